// From a picture's recorded settings back to the form.

import { $ } from "./dom.js";
import { defaultOf } from "./fields.js";
import * as mask from "./mask.js";
import { notify } from "./messages.js";
import { chooseFile, sendFile } from "./pictures.js";
import { FREEU, SIDES } from "./request.js";
import { announce, fill, named, refreshLists } from "./settings.js";
import * as source from "./source.js";
import * as units from "./units.js";

// The form's fields, where their names are not the settings'.
const FIELDS = {
  sampler: "sampler_name",
  rng: "randn_source",
  hires_scale: "hr_scale",
  hires_width: "hr_resize_x",
  hires_height: "hr_resize_y",
  hires_prompt: "hr_prompt",
  hires_negative_prompt: "hr_negative_prompt",
  hires_steps: "hr_second_pass_steps",
  hires_strength: "hr_strength",
  hires_upscaler: "hr_upscaler",
  hires_sampler: "hr_sampler_name",
  hires_scheduler: "hr_scheduler",
};
// A picture that leaves one of these out says nothing of it. For any other field it means the default.
const UNSAID = ["model", "variant", "width", "height", "steps", "cfg_scale", "guidance", "sampler_name", "seed", "strength"];

const spread = (numbers = [], names) => Object.fromEntries(numbers.map((number, at) => [names[at], number]));

/** What a file records. `values` are under the names of the form's fields, and `spelled` has the text of each. */
export async function recordOf(file) {
  const [[found]] = await Promise.all([sendFile("settings", file), refreshLists()]);
  const { precision, attention, text_encoders, outpaint, freeu, ...settings } = found.settings; // the first three are the server's to choose
  const names = { ...FIELDS, ...(outpaint && { strength: "outpaint_strength" }) };
  const renamed = (object) => Object.fromEntries(Object.entries(object).map(([key, value]) => [names[key] ?? key, value]));
  const isHires = ["hires_scale", "hires_width", "hires_height"].some((name) => name in settings);
  const use_source = found.needs.includes("image");
  const values = {
    ...renamed({ ...settings, rng: settings.rng === "cpu" ? "CPU" : "NV" }),
    ...{ ...spread(outpaint, SIDES), ...spread(freeu, FREEU), use_freeu: Boolean(freeu) },
    ...{ prompt: found.prompt, negative_prompt: found.negative_prompt, enable_hr: isHires && !use_source },
    ...{ use_source, source_use: outpaint ? "extend" : isHires && use_source ? "upscale" : "redraw" },
  };
  return { ...found, values, spelled: renamed(found.fields) };
}

/** A picture holds none of those that it was made from, so the user has to look at the ones that are loaded. */
function request(needs, hasUnits) {
  const masked = needs.includes("mask") ? " and a mask" : "";
  const what = source.name() ? `Check that ${source.name()} is the one` : "Choose it under Start image";
  return [
    needs.includes("image") && `It was made from another image${masked}, which it does not hold. ${what}.`,
    hasUnits && "It does not hold the pictures of its ControlNets and references. Choose or check those.",
  ];
}

export async function restore(file) {
  const found = await recordOf(file).catch((error) => {
    if (!error.message.startsWith("The picture holds no parameters")) throw error;
    notify(`${file.name} holds no settings. Editors and websites often remove them.`, { "Start from it": () => source.use(file) });
  });
  if (!found) return;
  const { spelled, needs, controls, references } = found;
  const implied = named().filter(({ name }) => !UNSAID.includes(name)).map((field) => [field.name, defaultOf(field)]);
  const values = { ...Object.fromEntries(implied), ...found.values };
  const off = $("source-tools").hidden || values.use_source ? [] : [source.name()];
  const failed = await fill(values);
  if (values.use_source && values.source_use === "redraw" && source.isMasked() && !needs.includes("mask")) {
    mask.clear(); // the editor's Undo brings it back
    off.push("the mask");
  }
  announce(); // the model decides which units count
  off.push(...units.restore("controls", controls.map(units.recordedControl)), ...units.restore("references", references));
  source.awaitImage();
  $("source-section").open ||= values.use_source;
  announce();

  const unrestored = [...found.unrestored, ...failed.map((name) => spelled[name] ?? name)];
  const sentences = [
    `Restored the settings of ${file.name}.`,
    off.length && `Switched off: ${off.join(", ")}.`,
    ...request(needs, controls.length + references.length),
    unrestored.length && `Not restored: ${unrestored.join("; ")}.`,
  ];
  const choose = async () => source.use(await chooseFile());
  notify(sentences.filter(Boolean).join(" "), values.use_source ? { "Choose image": choose } : {});
}
