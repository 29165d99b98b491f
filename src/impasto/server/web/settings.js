// The form: its choices, its defaults, and the request that it spells.

import { call } from "./api.js";
import { $, html } from "./dom.js";

export const form = $("settings");
export const fields = form.elements;
const STORED = "impasto.settings.1";
const USUAL = ["width", "height", "steps", "cfg_scale", "sampler_name", "scheduler", "guidance", "strength"];
export let usual = {}; // the chosen model's own settings, and what it takes

export const announce = () => form.dispatchEvent(new Event("input"));

/** False if the field is a list that lacks the value. */
export function set(name, value) {
  const field = fields[name];
  if (field.options && ![...field.options].some((option) => option.value === value)) return false;
  field[field.type === "checkbox" ? "checked" : "value"] = value;
  return true;
}

export async function start(info, models) {
  const lists = ["samplers", "schedulers", "latent-upscale-modes", "upscalers", "sd-vae"];
  const [samplers, schedulers, latents, upscalers, vaes] = await Promise.all(lists.map((name) => call(`sdapi/v1/${name}`)));
  const choices = {
    model: models.map((model) => model.filename),
    sampler_name: samplers.map((sampler) => sampler.name),
    scheduler: schedulers.map((scheduler) => scheduler.label),
    hr_upscaler: [...latents, ...upscalers].map((upscaler) => upscaler.name),
    hr_sampler_name: ["Use same sampler", ...samplers.map((sampler) => sampler.name)],
    hr_scheduler: ["Use same scheduler", ...schedulers.map((scheduler) => scheduler.label)],
    vae: ["Automatic", "None", ...vaes.map((vae) => vae.model_name)],
  };
  for (const [name, values] of Object.entries(choices)) {
    fields[name].replaceChildren(...values.map((value) => html("option", { value }, value)));
  }
  set("model", info.model.name);
  adopt(info.model);
  await fill(stored());

  form.addEventListener("input", remember);
  // A field in a closed section cannot show why it is refused.
  form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  fields.model.addEventListener("change", () => lookUp().then(announce));
  fields.variant.addEventListener("change", () => lookUp(fields.variant.value).then(announce));
}

/** Adopts the chosen model. If it does not open, the plan says why. */
async function lookUp(variant = "") {
  const model = fields.model.value;
  const found = await call(`impasto/v1/info?${new URLSearchParams({ model, variant })}`).catch(() => null);
  if (found && model === fields.model.value) adopt(found.model);
}

/** Sets fields, the model first since the others depend on it. Returns the names of those that could not be set. */
export async function fill({ model = fields.model.value, variant = "", ...rest }) {
  const failed = set("model", model) ? [] : ["model"];
  if (fields.model.value !== usual.name || (variant && variant !== usual.variant)) await lookUp(variant);
  if (variant && variant !== usual.variant) failed.push("variant");
  return [...failed, ...Object.keys(rest).filter((name) => !(fields[name] && set(name, rest[name])))];
}

/** Takes a model's usual settings, wherever the last model's have not been changed, and offers only what it has. */
function adopt(model) {
  for (const name of USUAL) {
    if (!usual.name || fields[name].value === String(usual[name] ?? "")) set(name, model[name] ?? "");
  }
  for (const side of [fields.width, fields.height]) {
    side.min = side.step = model.size_step;
    side.value = Math.max(1, Math.round(side.value / model.size_step)) * model.size_step;
  }
  fields.variant.replaceChildren(...model.variants.map((value) => html("option", { value, selected: value === model.variant }, value)));
  $("variant-label").hidden = model.variants.length < 2;
  $("guidance-label").hidden = model.guidance === null;
  $("references-section").hidden = !model.references;
  usual = model;
}

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORED)) ?? {};
  } catch {
    return {};
  }
}

function remember() {
  const values = [...fields].filter((f) => f.name).map((f) => [f.name, f.type === "checkbox" ? f.checked : f.value]);
  $("hires-state").textContent = hires() ? `${fields.hr_scale.value}×` : "";
  try {
    localStorage.setItem(STORED, JSON.stringify(Object.fromEntries(values)));
  } catch {
    // Storage is switched off, so the settings last only as long as the page.
  }
}

const hires = () => fields.enable_hr.checked && !$("hires-fields").disabled;

/** The body of a txt2img request. */
export function request() {
  const numbers = ["width", "height", "batch_size", "steps", "cfg_scale", "clip_skip", "hr_scale", "hr_second_pass_steps"];
  const texts = ["prompt", "negative_prompt", "sampler_name", "scheduler", "hr_upscaler", "hr_sampler_name", "hr_scheduler"];
  const optional = ["eta", "shift", "prediction"];
  return {
    ...Object.fromEntries(numbers.map((name) => [name, Number(fields[name].value)])),
    ...Object.fromEntries(texts.map((name) => [name, fields[name].value])),
    ...Object.fromEntries(optional.map((name) => [name, fields[name].value || null])),
    variant: fields.model.value === usual.name ? fields.variant.value : null,
    guidance: $("guidance-label").hidden ? null : fields.guidance.value || null,
    seed: fields.seed.value || -1, // as text, since a seed can have more digits than a number holds
    enable_hr: hires(),
    denoising_strength: Number(fields.hr_strength.value),
    override_settings: {
      sd_model_checkpoint: fields.model.value,
      sd_vae: fields.vae.value,
      eta_noise_seed_delta: Number(fields.noise_seed_delta.value),
      sd_noise_schedule: fields.zero_terminal_snr.value === "true" ? "Zero Terminal SNR" : "Default",
      randn_source: fields.randn_source.value,
      live_previews_enable: true,
      show_progress_every_n_steps: 2,
    },
  };
}
