// From a PNG's parameters back to the form.

import { call, dataUri } from "./api.js";
import { announce, set } from "./settings.js";

const FIELDS = {
  Prompt: "prompt",
  "Negative prompt": "negative_prompt",
  Steps: "steps",
  Sampler: "sampler_name",
  "Schedule type": "scheduler",
  "CFG scale": "cfg_scale",
  Seed: "seed",
  "Size-1": "width",
  "Size-2": "height",
  "Clip skip": "clip_skip",
  RNG: "randn_source",
  VAE: "vae",
  "Hires upscale": "hr_scale",
  "Hires steps": "hr_second_pass_steps",
  "Hires upscaler": "hr_upscaler",
};
// What a PNG means by leaving a field out.
const IMPLIED = { "Clip skip": "1", "Hires steps": "", "Schedule type": "Automatic", RNG: "NV", VAE: "Automatic" };
const DESCRIPTIVE = ["Version", "Model hash", "VAE hash", "Lora hashes", "TI hashes"];

/** Returns a sentence on what was restored. */
export async function restore(file) {
  const { parameters } = await call("sdapi/v1/png-info", { image: await dataUri(file) });
  if (!parameters.Steps) throw new Error(`${file.name} holds no settings. Editors and websites often remove them.`);
  const { Model: name, ...given } = { ...IMPLIED, ...parameters };
  const older = given.Sampler?.match(/^(.+) (Karras|Exponential)$/); // A1111 used to name the schedule here
  if (older) [, given.Sampler, given["Schedule type"]] = older;

  const hires = "Hires upscale" in given;
  const places = { ...FIELDS, "Denoising strength": hires ? "hr_strength" : "strength" };
  set("enable_hr", hires);
  set("batch_size", "1");
  const missed = Object.entries(given).filter(
    ([key, value]) => !DESCRIPTIVE.includes(key) && !(Object.hasOwn(places, key) && set(places[key], value)),
  );
  const models = await call("sdapi/v1/sd-models");
  const model =
    models.find((each) => each.hash && each.hash === given["Model hash"]) ??
    models.find((each) => each.model_name === name) ??
    models.find((each) => each.filename.replace(/^.*\/|\.\w+$/g, "") === name);
  if (name && !(model && set("model", model.filename))) missed.unshift(["Model", name]);
  announce();
  const rest = missed.length ? ` Not restored: ${missed.map((pair) => pair.join(": ")).join("; ")}.` : "";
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
