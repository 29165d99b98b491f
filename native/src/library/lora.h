// Plain LoRAs and LoCons, under kohya's, diffusers' and PEFT's names.
#pragma once

#include "library/checkpoint.h"

namespace impasto {

// Adds the file's changes to the sources, which then point into the file.
void apply_lora(const Bundle& bundle, const TensorFile& file, const impasto_lora& use, Sources& sources,
                const Notify& note);

}  // namespace impasto
