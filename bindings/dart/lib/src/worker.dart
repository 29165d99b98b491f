// The isolate that owns a model and makes the calls that block.
import 'dart:ffi';
import 'dart:isolate';
import 'dart:typed_data';

import 'native.dart';
import 'types.dart';

typedef PictureSize = ({int width, int height});

/// The worker runs the task, and sends its [Event]s and then one [Outcome] to `reply`.
typedef Request = ({Object? Function(Worker) task, SendPort reply});

final class Outcome {
  const Outcome(this.value, this.error, this.device);

  final Object? value, error;
  final String device;
}

// The library calls back on the calling thread, so these run in the worker, during a task.
SendPort? _listener;

void _onNote(Address user, Text note) => _listener?.send(Note(readText(note)));

void _onProgress(Address user, int stage, int done, int total) {
  if (stage < Stage.values.length) _listener?.send(Progress(Stage.values[stage], done, total));
}

void _onPreview(Address user, int step, Pointer<Uint8> pixels, int width, int height) =>
    _listener?.send(Preview(step, _copied(pixels, width, height)));

Picture _copied(Pointer<Uint8> pixels, int width, int height) =>
    Picture(width, height, Uint8List.fromList(pixels.asTypedList(width * height * 3)));

void serve((SendPort, String?) start) {
  final worker = Worker._(start.$2);
  start.$1.send(worker._requests.sendPort);
  worker._requests.listen((message) {
    final (:task, :reply) = message as Request;
    Object? value, error;
    _listener = reply;
    try {
      value = task(worker);
    } catch (caught) {
      error = caught;
    }
    reply.send(Outcome(value, error, worker._device));
  });
}

final class Worker {
  Worker._(this._path);

  final String? _path;
  final _requests = ReceivePort();
  late final _library = Library(_path);
  final _sizes = <PictureSize>[];
  Address _model = nullptr;

  String get _device => _model == nullptr ? '' : readText(_library.modelDevice(_model));

  (String, List<PictureSize>) open(ModelOptions options) => Scope.run((scope) {
        final bundle = scope<Address>(), model = scope<Address>(), sides = scope<Int32>(2);
        _library.check(_library.bundleOpenMemory(scope.bytes(options.bundle), options.bundle.length, bundle));
        try {
          _library.check(_library.modelOpen(bundle.value, _nativeOptions(scope, options), model));
          _model = model.value;
          while (_library.bundleSize(bundle.value, _sizes.length, sides, sides + 1) != 0) {
            _sizes.add((width: sides[0], height: sides[1]));
          }
          return (readText(_library.bundleFamily(bundle.value)), _sizes);
        } finally {
          _library.bundleFree(bundle.value);
        }
      });

  int memory(Job job) => Scope.run((scope) {
        final bytes = scope<Uint64>();
        _library.check(_library.jobMemory(_model, _nativeJob(scope, job), bytes));
        return bytes.value;
      });

  Picture generate(Job job, int cancelToken) => Scope.run((scope) {
        final own = _nativeJob(scope, job)..ref.cancel = Pointer.fromAddress(cancelToken);
        final NativeJob(:width, :height) = own.ref;
        // The library refuses any other size before it writes.
        final room = _sizes.contains((width: width, height: height)) ? width * height * 3 : 1;
        final pixels = scope<Uint8>(room);
        _library.check(_library.generate(_model, own, pixels, room));
        return _copied(pixels, width, height);
      });

  void releaseMemory() => _library.check(_library.modelReleaseMemory(_model));

  void close() {
    _requests.close();
    if (_model != nullptr) _library.modelFree(_model);
    _model = nullptr;
  }

  Pointer<NativeOptions> _nativeOptions(Scope scope, ModelOptions options) {
    final own = scope<NativeOptions>();
    own.ref
      ..structSize = sizeOf<NativeOptions>()
      ..checkpoint = scope.text(options.checkpoint)
      ..vae = scope.text(options.vae)
      ..textEncoder = scope.text(options.textEncoder)
      ..textEncoder2 = scope.text(options.textEncoder2)
      ..taesd = scope.text(options.taesd)
      ..weightType = scope.text(options.weightType)
      ..cacheFolder = scope.text(options.cacheFolder)
      ..openclLibrary = scope.text(options.openclLibrary)
      ..onNote = Pointer.fromFunction<OnNote>(_onNote)
      ..maxMemory = RangeError.checkNotNegative(options.maxMemory, 'maxMemory')
      ..threads = _int32(options.threads)
      ..int8 = options.int8 ? 1 : 0
      ..prediction = options.prediction.index
      ..device = options.device.index
      ..openclKernels = options.openclKernels.index
      ..retryOpencl = options.retryOpencl ? 1 : 0;
    return own;
  }

  /// The library cannot see how long the image and the mask are, so they are checked here.
  PictureSize _sizeOf(Job job) {
    final image = job.image, mask = job.mask;
    final given = image == null ? null : (width: image.width, height: image.height);
    final size = job.size ?? given ?? _sizes.first;
    if (size.width < 1 || size.height < 1) throw const ImpastoException(Status.invalidArgument, 'The size is empty.');
    if ((given ?? size) != size || (mask != null && mask.length != size.width * size.height)) {
      throw const ImpastoException(Status.invalidArgument, "The image and the mask must be of the job's size.");
    }
    return size;
  }

  Pointer<NativeJob> _nativeJob(Scope scope, Job job) {
    final own = scope<NativeJob>(), loras = scope<NativeLora>(job.loras.length), size = _sizeOf(job);
    for (final (index, lora) in job.loras.indexed) {
      loras[index]
        ..structSize = sizeOf<NativeLora>()
        ..path = scope.text(lora.path)
        ..strength = lora.strength
        ..textStrength = lora.textStrength;
    }
    own.ref
      ..structSize = sizeOf<NativeJob>()
      ..prompt = scope.text(job.prompt)
      ..negativePrompt = scope.text(job.negativePrompt)
      ..schedule = scope.text(job.schedule)
      ..image = scope.bytes(job.image?.rgb)
      ..mask = scope.bytes(job.mask)
      ..loras = loras
      ..loraCount = job.loras.length
      ..onProgress = Pointer.fromFunction<OnProgress>(_onProgress)
      ..onPreview = job.previewEvery == 0 ? nullptr : Pointer.fromFunction<OnPreview>(_onPreview)
      ..seed = job.seed
      ..cfgScale = job.cfgScale
      ..strength = job.strength
      ..width = _int32(size.width)
      ..height = _int32(size.height)
      ..steps = _int32(job.steps)
      ..sampler = job.sampler.index
      ..rng = job.rng.index
      ..clipSkip = _int32(job.clipSkip)
      ..previewEvery = job.previewEvery == 0 ? 1 : _int32(job.previewEvery)
      ..taesdPreviews = job.taesdPreviews ? 1 : 0
      ..taesdDecodes = job.taesdDecodes ? 1 : 0;
    return own;
  }
}

/// A number that is too large stays too large, where cutting off its high bits could make it valid.
int _int32(int number) => number.clamp(-0x80000000, 0x7fffffff);
