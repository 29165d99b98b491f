// The caller's side of a model.
import 'dart:async';
import 'dart:ffi';
import 'dart:isolate';

import 'native.dart';
import 'types.dart';
import 'worker.dart';

/// A checkpoint on a device. Calls wait their turn. It holds its memory until [close].
final class Model {
  Model._(this._requests, this._library);

  /// Opens the files and checks their headers. [library] is the C library's path, if the system would not find it.
  static Future<Model> open(ModelOptions options, {String? library}) async {
    final functions = Library(library), started = ReceivePort();
    await Isolate.spawn(serve, (started.sendPort, library), debugName: 'impasto');
    final model = Model._(await started.first as SendPort, functions);
    try {
      final (family, sizes) = await model._ask(_opening(options), (note) => model.notes.add('$note'));
      return model
        ..family = family
        ..sizes = List.unmodifiable(sizes);
    } catch (_) {
      await model.close();
      rethrow;
    }
  }

  /// "SD 1", "SD 2" or "SDXL".
  late final String family;

  /// The sizes that the bundle draws.
  late final List<({int width, int height})> sizes;

  /// What came up as the model was opened, such as why OpenCL is not used.
  final notes = <String>[];

  /// What runs the next job.
  String get device => _device;

  final SendPort _requests;
  final Library _library;
  final _unfinished = <Generation>{};
  String _device = '';
  Future<void>? _closed;

  /// The most bytes that the model will hold while it runs this job next.
  Future<int> memoryFor(Job job) => _ask(_measuring(job));

  /// Frees the weights that earlier jobs have left in memory.
  Future<void> releaseMemory() => _ask(_releasing);

  Generation generate(Job job) {
    final generation = Generation._(_library);
    _unfinished.add(generation);
    generation.picture = _ask(_drawing(job, generation._token.address), generation._events.add).whenComplete(() {
      _unfinished.remove(generation);
      generation._finish();
    })
      ..ignore(); // a cancelled job that nobody awaits is no unhandled error
    return generation;
  }

  /// Cancels the jobs that have not finished, and frees the model.
  Future<void> close() {
    for (final generation in _unfinished) {
      generation.cancel();
    }
    return _closed ??= _ask(_closing);
  }

  Future<T> _ask<T>(T Function(Worker) task, [void Function(Event)? onEvent]) async {
    if (_closed != null) throw StateError('The model is closed.');
    final replies = ReceivePort();
    _requests.send((task: task, reply: replies.sendPort));
    await for (final reply in replies) {
      if (reply is! Outcome) {
        onEvent?.call(reply as Event);
        continue;
      }
      _device = reply.device;
      if (reply.error case final error?) throw error;
      return reply.value as T;
    }
    throw StateError('The worker has gone.');
  }
}

// Tasks are made out here, since a closure takes all that is around it to the other isolate.
(String, List<PictureSize>) Function(Worker) _opening(ModelOptions options) => (worker) => worker.open(options);
int Function(Worker) _measuring(Job job) => (worker) => worker.memory(job);
Picture Function(Worker) _drawing(Job job, int token) => (worker) => worker.generate(job, token);
void _releasing(Worker worker) => worker.releaseMemory();
void _closing(Worker worker) => worker.close();

/// A job that waits, runs or has ended.
final class Generation {
  Generation._(this._library) : _token = _library.cancelTokenNew();

  /// It fails with an [ImpastoException], whose status is [Status.cancelled] after [cancel].
  late final Future<Picture> picture;

  /// Progress, previews and notes. It ends with the job.
  Stream<Event> get events => _events.stream;

  final Library _library;
  final _events = StreamController<Event>();
  Pointer<Void> _token;

  /// Stops the job within one layer, or before it starts. Once it has ended this does nothing.
  void cancel() => _library.cancel(_token);

  void _finish() {
    _library.cancelTokenFree(_token);
    _token = nullptr;
    unawaited(_events.close());
  }
}
