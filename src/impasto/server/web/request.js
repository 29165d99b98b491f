// From values, under the names of the form's fields, to the body of a job.

import { $ } from "./dom.js";
import { check } from "./fields.js";
import * as settings from "./settings.js";
import * as source from "./source.js";
import * as units from "./units.js";

/** What is empty is left to the model. Numbers go as text, since a seed can have more digits than a number holds. */
export function bodyOf(values) {
  const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== ""));
  const { vae, noise_seed_delta, zero_terminal_snr, randn_source, strength, hr_strength, ...others } = given;
  const { use_source, only_masked, mask_padding, ...body } = others; // the start image sends these in its own way
  return {
    ...body,
    denoising_strength: strength ?? hr_strength,
    override_settings: {
      sd_vae: vae,
      eta_noise_seed_delta: Number(noise_seed_delta ?? 0),
      sd_noise_schedule: zero_terminal_snr === "true" ? "Zero Terminal SNR" : "Default",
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
  return { ...bodyOf(values), ...source.request(content), ...units.request(content) };
}
