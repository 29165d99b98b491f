// From a picture's recorded settings back to the form.

import { call, dataUri } from "./api.js";
import { announce, fields, fill, set } from "./settings.js";

// The form's fields, where their names are not the settings'.
const FIELDS = {
  sampler: "sampler_name",
  rng: "randn_source",
  hires_scale: "hr_scale",
  hires_steps: "hr_second_pass_steps",
  hires_strength: "hr_strength",
  hires_upscaler: "hr_upscaler",
  hires_sampler: "hr_sampler_name",
  hires_scheduler: "hr_scheduler",
};
// What a picture means by leaving a setting out.
const IMPLIED = {
  ...{ clip_skip: 1, scheduler: "Automatic", rng: "NV", vae: "Automatic" },
  ...{ hires_steps: "", hires_upscaler: "Latent", hires_sampler: "Use same sampler", hires_scheduler: "Use same scheduler" },
  ...{ eta: "", noise_seed_delta: "", prediction: "", shift: "", zero_terminal_snr: false },
};

/** The value as the field's list spells it, if it has one. */
function spelled(field, value) {
  const text = value === "philox" ? "NV" : String(value);
  const values = [...(field?.options ?? [])].map((option) => option.value);
  return values.includes(text) ? text : (values.find((each) => each.toLowerCase() === text.toLowerCase()) ?? text);
}

/** Returns a sentence on what was restored. */
export async function restore(file) {
  const found = await call("impasto/v1/settings", { image: await dataUri(file) });
  const { precision, text_encoders, ...settings } = found.settings; // those are the server's to choose
  const { prompt, negative_prompt, unrestored } = found;
  set("enable_hr", "hires_scale" in settings);
  const wanted = Object.entries({ ...IMPLIED, prompt, negative_prompt, batch_size: 1, ...settings });
  const name = (setting) => FIELDS[setting] ?? setting;
  const failed = await fill(Object.fromEntries(wanted.map(([key, value]) => [name(key), spelled(fields[name(key)], value)])));
  for (const [setting] of wanted) if (failed.includes(name(setting))) unrestored.push(found.fields[setting] ?? setting);
  announce();
  const rest = unrestored.length ? ` Not restored: ${unrestored.join("; ")}.` : "";
  return `Restored the settings of ${file.name}.${rest}`;
}

export function onDrop(take) {
  const holdsFile = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!holdsFile(event)) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dropping"));
  addEventListener("drop", (event) => {
    document.body.classList.remove("dropping");
    if (!holdsFile(event)) return;
    event.preventDefault();
    take(event.dataTransfer.files[0]);
  });
}
