// From values, under the names of the form's fields, to the body of a job.

import { $ } from "./dom.js";
import { check } from "./fields.js";
import * as settings from "./settings.js";
import * as source from "./source.js";
import * as units from "./units.js";

export const SIDES = ["left", "top", "right", "bottom"];
export const FREEU = ["b1", "b2", "s1", "s2"];

const without = (values, names) => Object.fromEntries(Object.entries(values).filter(([name]) => !names.includes(name)));

function maskFields({ only_masked, mask_padding, masked_content, width, height }, start) {
  const inpainting_fill = masked_content === "fill" ? 0 : 1;
  // What is repainted goes back into the whole image, which so keeps its size even if the model works at another.
  const inpaint_full_res = only_masked === "true" || Number(width) !== start.width || Number(height) !== start.height;
  return { mask: start.mask, inpainting_fill, inpaint_full_res, inpaint_full_res_padding: mask_padding ?? settings.info.limits.side };
}

function startFields(values, start) {
  if (!start) return {};
  if (values.source_use === "upscale") return { enable_hr: true, firstpass_image: start.image };
  if (values.source_use === "extend") return { init_images: [start.image], outpaint: SIDES.map((side) => values[side]) };
  return { init_images: [start.image], resize_mode: 1, ...(start.mask && maskFields(values, start)) };
}

/**
 * What is empty is left to the model. Numbers go as text, since a seed can have more digits than a number holds.
 * `start` has the start image, its size and any mask.
 */
export function bodyOf(values, start) {
  const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== ""));
  const { vae, noise_seed_delta, zero_terminal_snr, randn_source, strength, outpaint_strength, hr_strength, hr_upscaler, ...body } = given;
  return {
    ...without(body, ["use_source", "source_use", "only_masked", "mask_padding", "masked_content", ...SIDES, "use_freeu", ...FREEU]),
    freeu: given.use_freeu ? FREEU.map((name) => given[name]) : undefined,
    ...startFields(given, start),
    denoising_strength: strength ?? outpaint_strength ?? hr_strength,
    hr_upscaler: hr_upscaler === "Automatic" ? undefined : hr_upscaler,
    override_settings: {
      sd_vae: vae,
      eta_noise_seed_delta: Number(noise_seed_delta ?? 0),
      sd_noise_schedule: String(zero_terminal_snr) === "true" ? "Zero Terminal SNR" : "Default",
      randn_source,
      live_previews_enable: true,
      show_progress_every_n_steps: 2,
    },
  };
}

/** The job that the form spells. `content` gives what is sent for a picture. */
export function formBody(content) {
  check($("fields"));
  const values = settings.values();
  if (values.model !== settings.usual.name) delete values.variant; // that is still the last model's
  return { ...bodyOf(values, source.chosen(content)), ...units.request(content) };
}
