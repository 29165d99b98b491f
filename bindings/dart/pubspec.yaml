name: impasto
description: Stable Diffusion on the device, through Impasto's C library.
version: 0.1.0
publish_to: none

environment:
  sdk: ^3.3.0
