// A Flutter app's lib/main.dart. It needs the packages impasto and path_provider, the asset sd15.impasto, and
// model.safetensors in the app's support folder. docs/android.md has the steps.
import 'dart:ui' as ui;

import 'package:flutter/material.dart';
import 'package:flutter/services.dart';
import 'package:impasto/impasto.dart';
import 'package:path_provider/path_provider.dart';

void main() => runApp(const MaterialApp(home: Studio()));

Future<Model> openModel() async {
  final folder = (await getApplicationSupportDirectory()).path;
  return Model.open(
    ModelOptions(
      bundle: Uint8List.sublistView(await rootBundle.load('assets/sd15.impasto')),
      checkpoint: '$folder/model.safetensors',
      cacheFolder: '$folder/impasto',
      device: Device.opencl,
      maxMemory: 1500 << 20,
    ),
  );
}

class Studio extends StatefulWidget {
  const Studio({super.key});

  @override
  State<Studio> createState() => _StudioState();
}

class _StudioState extends State<Studio> {
  final _model = openModel();
  Generation? _generation;
  ui.Image? _image;
  String _status = '';

  void _update(VoidCallback change) => mounted ? setState(change) : null;

  void _show(Picture picture) => ui.decodeImageFromPixels(picture.toRgba(), picture.width, picture.height,
      ui.PixelFormat.rgba8888, (image) => _update(() => _image = image));

  Future<void> _draw(String prompt) async {
    try {
      _generation?.cancel();
      final generation = _generation = (await _model).generate(Job(prompt: prompt, previewEvery: 1));
      generation.events.listen((event) => event is Preview ? _show(event.picture) : _update(() => _status = '$event'));
      _show(await generation.picture);
    } on ImpastoException catch (error) {
      _update(() => _status = error.message);
    }
  }

  @override
  void dispose() {
    _model.then((model) => model.close()).ignore();
    super.dispose();
  }

  @override
  Widget build(BuildContext context) => Scaffold(
        body: SafeArea(
          child: Column(
            children: [
              TextField(onSubmitted: _draw, decoration: const InputDecoration(hintText: 'Prompt')),
              Expanded(child: RawImage(image: _image, width: double.infinity, fit: BoxFit.contain)),
              Text(_status),
              TextButton(onPressed: () => _generation?.cancel(), child: const Text('Cancel')),
            ],
          ),
        ),
      );
}
