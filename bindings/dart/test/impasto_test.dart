// dart test/impasto_test.dart LIBRARY BUNDLE CHECKPOINT LORA FOLDER
//
// It needs no other package. tests/library/test_library_dart.py runs it, and compares the pictures in FOLDER with Python's.
import 'dart:async';
import 'dart:io';
import 'dart:typed_data';

import 'package:impasto/impasto.dart';

void check(bool holds, String what) {
  if (!holds) throw StateError('Not so: $what');
}

Future<void> refused(Future<Object?> call, Status status, String words) async {
  try {
    await call;
  } on ImpastoException catch (error) {
    return check(error.status == status && error.message.contains(words), '$error is about $words');
  }
  check(false, 'the call fails with $words');
}

const quick = Job(prompt: 'a red círcle 🦊', negativePrompt: 'blue', steps: 3, seed: -2, previewEvery: 2);

Future<Picture> drawsWithEventsOffThisIsolate(Model model) async {
  var ticks = 0;
  final timer = Timer.periodic(const Duration(milliseconds: 1), (_) => ticks++);
  final generation = model.generate(quick);
  final events = await generation.events.toList();
  timer.cancel();
  check(ticks > 2, 'this isolate goes on meanwhile');
  final steps = events.whereType<Progress>().where((each) => each.stage == Stage.sampling).map((each) => each.done);
  check(steps.join() == '0123' && '${events.last}' == 'decoding 1/1', 'every step is reported');
  final preview = events.whereType<Preview>().single;
  check(preview.step == 2 && preview.picture.width == 8, 'the second step has a preview');
  generation.cancel();
  return generation.picture;
}

Future<void> cancels(Model model, Picture expected) async {
  final running = model.generate(const Job(prompt: 'a star', steps: 8)), waiting = model.generate(quick);
  final later = model.generate(quick);
  waiting.cancel();
  await running.events.first;
  running.cancel();
  await refused(running.picture, Status.cancelled, 'cancelled');
  await refused(waiting.picture, Status.cancelled, 'cancelled');
  check('${(await later.picture).rgb}' == '${expected.rgb}', 'a later job is not touched');
}

Future<void> refusesWrongJobs(Model model) async {
  Future<void> invalid(Job job, String words) => refused(model.generate(job).picture, Status.invalidArgument, words);
  await invalid(const Job(prompt: '', size: (width: 1 << 40, height: 8)), 'no plans');
  await invalid(const Job(prompt: '', steps: (1 << 32) + 1), 'steps');
  await invalid(const Job(prompt: 'a\x00b'), 'NUL');
  await invalid(Job(prompt: '', size: model.sizes.first, image: Picture(1, 1, Uint8List(3))), "job's size");
  await invalid(Job(prompt: '', mask: Uint8List(1)), "job's size");
}

Future<void> main(List<String> arguments) async {
  final [library, bundlePath, checkpoint, lora, folder] = arguments;
  final bundle = File(bundlePath).readAsBytesSync();
  Future<Model> open(ModelOptions options) => Model.open(options, library: library);
  await refused(open(ModelOptions(bundle: bundle, checkpoint: 'absent-名')), Status.ioError, 'absent-名');
  await refused(open(ModelOptions(bundle: bundle.sublist(9), checkpoint: checkpoint)), Status.damagedFile, 'bundle');

  final model = await open(
    ModelOptions(
        bundle: bundle,
        checkpoint: checkpoint,
        threads: 2,
        maxMemory: 200 << 20,
        device: Device.opencl,
        openclLibrary: 'absent',
        cacheFolder: folder),
  );
  check(model.family == 'SD 1' && model.sizes.single == (width: 64, height: 64), 'the bundle is described');
  check(model.device.contains('2 threads') && model.notes.single.contains('CPU takes over'), 'the app is told why');
  check(await model.memoryFor(quick) > 10 << 20, 'a job takes memory');

  final drawn = await drawsWithEventsOffThisIsolate(model);
  check(drawn.toRgba().sublist(4, 8).join() == [...drawn.rgb.sublist(3, 6), 255].join(), 'RGBA has the same colours');
  await model.releaseMemory();
  await cancels(model, drawn);
  await refusesWrongJobs(model);

  final mask = Uint8List(64 * 64)..fillRange(0, 64 * 24, 255);
  final repainting = Job(
      prompt: 'a green star',
      image: drawn,
      mask: mask,
      strength: 0.5,
      steps: 4,
      cfgScale: 3,
      seed: 9,
      sampler: Sampler.eulerA,
      schedule: 'karras',
      rng: Rng.cpu,
      clipSkip: 2,
      loras: [Lora(lora, strength: 0.5, textStrength: 0.25)]);
  File('$folder/drawn.rgb').writeAsBytesSync(drawn.rgb);
  File('$folder/repainted.rgb').writeAsBytesSync((await model.generate(repainting).picture).rgb);

  final last = model.generate(const Job(prompt: 'a star', steps: 8));
  await model.close();
  await refused(last.picture, Status.cancelled, 'cancelled');
  await model.close();
  print('passed'); // and the program ends, since no port is left open
}
