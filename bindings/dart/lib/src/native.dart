// native/include/impasto.h in dart:ffi's terms, and memory for its arguments.
import 'dart:convert';
import 'dart:ffi';
import 'dart:io';
import 'dart:typed_data';

import 'types.dart';

typedef Address = Pointer<Void>;
typedef Text = Pointer<Uint8>;
typedef OnNote = Void Function(Address, Text);
typedef OnProgress = Void Function(Address, Int32, Int32, Int32);
typedef OnPreview = Void Function(Address, Int32, Pointer<Uint8>, Int32, Int32);

final class NativeOptions extends Struct {
  @Size()
  external int structSize;
  external Text checkpoint, vae, textEncoder, textEncoder2, taesd, weightType, cacheFolder, openclLibrary;
  external Pointer<NativeFunction<OnNote>> onNote;
  external Address user;
  @Uint64()
  external int maxMemory;
  @Int32()
  external int threads, int8, prediction, device, openclKernels, retryOpencl;
}

final class NativeLora extends Struct {
  @Size()
  external int structSize;
  external Text path;
  @Double()
  external double strength, textStrength;
}

final class NativeJob extends Struct {
  @Size()
  external int structSize;
  external Text prompt, negativePrompt, schedule;
  external Pointer<Uint8> image, mask;
  external Pointer<NativeLora> loras;
  @Size()
  external int loraCount;
  external Address cancel;
  external Pointer<NativeFunction<OnProgress>> onProgress;
  external Pointer<NativeFunction<OnPreview>> onPreview;
  external Address user;
  @Uint64()
  external int seed;
  @Double()
  external double cfgScale, strength;
  @Int32()
  external int width, height, steps, sampler, rng, clipSkip, previewEvery, taesdPreviews, taesdDecodes, reserved;
}

/// The library's functions. Each isolate opens it for itself.
final class Library {
  Library(String? path) : _library = DynamicLibrary.open(path ?? _usualName);

  static final _usualName = switch (Platform.operatingSystem) {
    'windows' => 'impasto.dll',
    'macos' || 'ios' => 'libimpasto.dylib',
    _ => 'libimpasto.so',
  };
  final DynamicLibrary _library;

  late final _lastError = _library.lookupFunction<Text Function(), Text Function()>('impasto_last_error');
  late final bundleOpenMemory =
      _library.lookupFunction<Int32 Function(Text, Size, Pointer<Address>), int Function(Text, int, Pointer<Address>)>(
          'impasto_bundle_open_memory');
  late final bundleFree = _release('impasto_bundle_free');
  late final bundleFamily = _describe('impasto_bundle_family');
  late final bundleSize = _library.lookupFunction<Int32 Function(Address, Int32, Pointer<Int32>, Pointer<Int32>),
      int Function(Address, int, Pointer<Int32>, Pointer<Int32>)>('impasto_bundle_size');
  late final modelOpen = _library.lookupFunction<Int32 Function(Address, Pointer<NativeOptions>, Pointer<Address>),
      int Function(Address, Pointer<NativeOptions>, Pointer<Address>)>('impasto_model_open');
  late final modelFree = _release('impasto_model_free');
  late final modelDevice = _describe('impasto_model_device');
  late final modelReleaseMemory =
      _library.lookupFunction<Int32 Function(Address), int Function(Address)>('impasto_model_release_memory');
  late final cancelTokenNew =
      _library.lookupFunction<Address Function(), Address Function()>('impasto_cancel_token_new');
  late final cancel = _release('impasto_cancel');
  late final cancelTokenFree = _release('impasto_cancel_token_free');
  late final jobMemory = _library.lookupFunction<Int32 Function(Address, Pointer<NativeJob>, Pointer<Uint64>),
      int Function(Address, Pointer<NativeJob>, Pointer<Uint64>)>('impasto_job_memory');
  late final generate = _library.lookupFunction<Int32 Function(Address, Pointer<NativeJob>, Pointer<Uint8>, Size),
      int Function(Address, Pointer<NativeJob>, Pointer<Uint8>, int)>('impasto_generate');

  void Function(Address) _release(String name) =>
      _library.lookupFunction<Void Function(Address), void Function(Address)>(name);
  Text Function(Address) _describe(String name) =>
      _library.lookupFunction<Text Function(Address), Text Function(Address)>(name);

  /// Throws unless the status is that of success. It has to follow the call at once, since the message is the thread's.
  void check(int status) {
    if (status == 0) return;
    throw ImpastoException(Status.values.elementAtOrNull(status) ?? Status.internalError, readText(_lastError()));
  }
}

String readText(Text text) {
  var length = 0;
  while (text[length] != 0) {
    length++;
  }
  return utf8.decode(text.asTypedList(length), allowMalformed: true);
}

/// Zeroed memory for the length of one call.
final class Scope implements Allocator {
  static final _runtime = Platform.isWindows ? DynamicLibrary.open('ucrtbase.dll') : DynamicLibrary.process();
  static final _calloc = _runtime.lookupFunction<Address Function(Size, Size), Address Function(int, int)>('calloc');
  static final _free = _runtime.lookupFunction<Void Function(Address), void Function(Address)>('free');
  final _blocks = <Address>[];

  static T run<T>(T Function(Scope) body) {
    final scope = Scope();
    try {
      return body(scope);
    } finally {
      scope._blocks.forEach(_free);
    }
  }

  @override
  Pointer<T> allocate<T extends NativeType>(int byteCount, {int? alignment}) {
    final block = _calloc(byteCount + 1, 1);
    if (block == nullptr) throw const ImpastoException(Status.outOfMemory, 'Memory ran out.');
    _blocks.add(block);
    return block.cast();
  }

  @override
  void free(Pointer<NativeType> pointer) {}

  /// A copy, with a zero behind it.
  Pointer<Uint8> bytes(Uint8List? data) =>
      data == null ? nullptr : (allocate<Uint8>(data.length)..asTypedList(data.length).setAll(0, data));

  Text text(String? text) {
    if (text != null && text.contains('\x00')) {
      throw const ImpastoException(Status.invalidArgument, 'A prompt or a path holds a NUL character. Take it out.');
    }
    return bytes(text == null ? null : utf8.encode(text));
  }
}
