/// SD 1, SD 2 and SDXL on the device. A model works in an isolate of its own, so no call blocks the caller's.
///
/// ```dart
/// final model = await Model.open(ModelOptions(bundle: bundleBytes, checkpoint: path));
/// final generation = model.generate(Job(prompt: 'a lighthouse at dusk'));
/// generation.events.listen(print);
/// final picture = await generation.picture;
/// await model.close();
/// ```
library;

export 'src/model.dart' show Generation, Model;
export 'src/types.dart';
