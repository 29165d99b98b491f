// Vary, Upscale and Extend. They work from the settings that the shown picture records, and leave the form alone.

import { $ } from "./dom.js";
import { check } from "./fields.js";
import * as gallery from "./gallery.js";
import { generate } from "./generating.js";
import { reporting } from "./messages.js";
import { read } from "./pictures.js";
import { bodyOf, FREEU, SIDES } from "./request.js";
import { recordOf } from "./restoring.js";
import { fields, infoOn, inSteps } from "./settings.js";
import { LARGE } from "./source.js";

// The recorded settings that give a picture its look, whatever is done to it next.
const LOOK = [
  ...["model", "variant", "prediction", "vae", "prompt", "negative_prompt", "clip_skip", "cfg_scale", "guidance"],
  ...["steps", "sampler_name", "scheduler", "shift", "zero_terminal_snr", "eta", "randn_source"],
  ...["cfg_rescale", "pag_scale", "use_freeu", ...FREEU, "freeu_version", "seamless", "step_cache"],
];
// A variation's strength, and the share of the model's usual strength at which a picture is redrawn in its place.
const AMOUNTS = { subtle: { variation: 0.1, redrawn: 0.5 }, strong: { variation: 0.35, redrawn: 0.85 } };

/** A seamless picture has to be drawn whole. */
const tiling = (model, look, area) => ({ tile_size: area > LARGE * model.width * model.height && !look.seamless ? model.width : "" });

/** A variation seed needs all that made the picture. Failing that, and for a variation of a variation, its pixels serve. */
function vary({ amount, count }, { record, look, picture, model }) {
  const { values, needs, controls, references, unrestored } = record;
  const isRepeatable = ![needs, controls, references, unrestored].some((list) => list.length) && Object.keys(values).every((name) => fields[name]);
  const { variation, redrawn } = AMOUNTS[amount.value];
  if (isRepeatable && !values.variation_strength) return bodyOf({ ...values, variation_strength: variation, batch_size: count.value });
  const strength = +(redrawn * model.strength).toFixed(2);
  return bodyOf({ ...look, strength, batch_size: count.value, ...tiling(model, look, picture.width * picture.height) }, picture);
}

function upscale({ scale, strength, upscaler }, { look, picture, model }) {
  const hires = { hr_scale: scale.value, hr_strength: strength.value, hr_upscaler: upscaler.value };
  return bodyOf({ ...look, source_use: "upscale", ...hires, ...tiling(model, look, picture.width * picture.height * scale.value ** 2) }, picture);
}

function extend(own, { look, picture, model }) {
  const margin = (at) => inSteps(([picture.width, picture.height][at % 2] * own.percent.value) / 100, model.size_step);
  const margins = Object.fromEntries(SIDES.map((side, at) => [side, own[side].checked ? margin(at) : 0]));
  if (!Object.values(margins).some(Boolean)) throw new Error("Tick a side to extend.");
  return bodyOf({ ...look, seamless: false, source_use: "extend", ...margins, mask_blur: fields.mask_blur.defaultValue }, picture);
}

async function shown() {
  const file = await gallery.current();
  const [record, picture] = await Promise.all([recordOf(file), read(file)]);
  if (!record.values.model) throw new Error("The model that made this picture is gone. Use the picture as the start image instead.");
  const look = Object.fromEntries(LOOK.map((name) => [name, record.values[name] ?? ""]));
  return { record, look, picture, model: (await infoOn(look.model, look.variant)).model };
}

export function start() {
  for (const [id, makeBody] of Object.entries({ vary, upscale, extend })) {
    $(id).addEventListener("submit", (event) => {
      event.preventDefault();
      reporting(() => {
        check($(id));
        $(id).hidePopover();
        return generate(async () => makeBody($(id).elements, await shown()));
      });
    });
  }
}
