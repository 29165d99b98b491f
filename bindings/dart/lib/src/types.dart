// What callers give and get. native/include/impasto.h says what each field means, and enums follow its order.
import 'dart:typed_data';

enum Status {
  ok,
  cancelled,
  invalidArgument,
  ioError,
  damagedFile,
  unsupported,
  outOfMemory,
  notFinite,
  busy,
  internalError,
}

enum Device { cpu, opencl }

enum OpenClKernels { auto, tiled, plain }

enum Prediction { auto, eps, v }

enum Sampler { euler, eulerA, dpmpp2m, lcm }

enum Rng { philox, cpu }

enum Stage { loading, encoding, sampling, decoding }

final class ImpastoException implements Exception {
  const ImpastoException(this.status, this.message);

  final Status status;

  /// The cause and the way out, fit to show to the user.
  final String message;

  @override
  String toString() => 'ImpastoException(${status.name}): $message';
}

final class ModelOptions {
  const ModelOptions({
    required this.bundle,
    required this.checkpoint,
    this.vae,
    this.textEncoder,
    this.textEncoder2,
    this.taesd,
    this.weightType,
    this.cacheFolder,
    this.openclLibrary,
    this.maxMemory = 0,
    this.threads = 0,
    this.int8 = false,
    this.prediction = Prediction.auto,
    this.device = Device.cpu,
    this.openclKernels = OpenClKernels.auto,
    this.retryOpencl = false,
  });

  /// The contents of what `impasto export --format bundle` wrote, such as an asset.
  final Uint8List bundle;
  final String checkpoint;
  final String? vae, textEncoder, textEncoder2, taesd, weightType, cacheFolder, openclLibrary;
  final int maxMemory, threads;
  final bool int8, retryOpencl;
  final Prediction prediction;
  final Device device;
  final OpenClKernels openclKernels;
}

final class Lora {
  const Lora(this.path, {this.strength = 1, double? textStrength}) : textStrength = textStrength ?? strength;

  final String path;
  final double strength, textStrength;
}

final class Job {
  const Job({
    required this.prompt,
    this.negativePrompt = '',
    this.size,
    this.steps = 20,
    this.cfgScale = 7,
    this.seed = 0,
    this.sampler = Sampler.euler,
    this.schedule,
    this.rng = Rng.philox,
    this.clipSkip = 1,
    this.image,
    this.mask,
    this.strength = 0.75,
    this.loras = const [],
    this.previewEvery = 0,
    this.taesdPreviews = false,
    this.taesdDecodes = false,
  });

  final String prompt, negativePrompt;
  final String? schedule;

  /// One of the model's sizes. By default it is that of [image], or else the first.
  final ({int width, int height})? size;
  final int steps, clipSkip;

  /// Its 64 bits count as unsigned.
  final int seed;

  /// Steps between [Preview]s, or 0 for none.
  final int previewEvery;
  final double cfgScale, strength;
  final Sampler sampler;
  final Rng rng;
  final Picture? image;

  /// One byte for each pixel of [image], 255 where it is repainted.
  final Uint8List? mask;
  final List<Lora> loras;
  final bool taesdPreviews, taesdDecodes;
}

final class Picture {
  Picture(this.width, this.height, this.rgb) {
    if (rgb.length != width * height * 3) throw ArgumentError('${width}x$height takes three bytes for each pixel');
  }

  final int width, height;
  final Uint8List rgb;

  /// The pixels as Flutter's `decodeImageFromPixels` takes them.
  Uint8List toRgba() {
    final rgba = Uint8List(width * height * 4)..fillRange(0, width * height * 4, 255);
    for (var at = 0; at < rgb.length; at++) {
      rgba[at + at ~/ 3] = rgb[at];
    }
    return rgba;
  }
}

sealed class Event {
  const Event();
}

final class Progress extends Event {
  const Progress(this.stage, this.done, this.total);

  final Stage stage;
  final int done, total;

  @override
  String toString() => '${stage.name} $done/$total';
}

final class Preview extends Event {
  const Preview(this.step, this.picture);

  final int step;
  final Picture picture;
}

/// What the user may want to know, such as why the CPU has taken over from OpenCL.
final class Note extends Event {
  const Note(this.text);

  final String text;

  @override
  String toString() => text;
}
