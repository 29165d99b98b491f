// The LoRAs of a job. They are tags in its prompt, as in A1111, and the list here only shows and edits those.

import { call } from "./api.js";
import { $, html, icon } from "./dom.js";
import { onClick } from "./messages.js";
import { pick } from "./picker.js";
import { announce, fields, onChange } from "./settings.js";

const TAG = /( ?)<(lora|lyco):([^<>:]+)(?::([-+.\d]+)(?=[:>]))?([^<>]*)>/gi;
const tags = () => [...fields.prompt.value.matchAll(TAG)];
let listed; // the prompt that the list shows

function rewrite(index, written) {
  const tag = tags()[index];
  const { value } = fields.prompt;
  fields.prompt.value = value.slice(0, tag.index) + written(tag) + value.slice(tag.index + tag[0].length);
}

function row([, , , name, weight = "1"], index) {
  const oninput = ({ target }) => {
    if (target.value) rewrite(index, ([, space, kind, , , rest]) => `${space}<${kind}:${name}:${Number(target.value)}${rest}>`);
    listed = fields.prompt.value; // the field that is being typed in has to stay
  };
  const onclick = () => {
    rewrite(index, () => "");
    announce();
    $("add-lora").focus();
  };
  return html(
    "li",
    {},
    html("span", {}, name),
    html("input", { type: "number", min: -1000, max: 1000, step: "any", value: Number(weight), "aria-label": `Weight of ${name}`, oninput }),
    html("button", { type: "button", class: "icon", "aria-label": `Remove ${name}`, onclick }, icon("cross")),
  );
}

function show() {
  if (listed === fields.prompt.value) return;
  listed = fields.prompt.value;
  $("loras").replaceChildren(...tags().map(row));
  $("loras-state").textContent = tags().map((tag) => tag[3]).join(", ");
}

async function add() {
  const files = await call("sdapi/v1/loras");
  const place = ({ path }) => path.replace(/\.\w+$/, "");
  const chosen = await pick("Add a LoRA", files.map(place), "Lora");
  if (!chosen) return;
  const { name } = files.find((file) => place(file) === chosen);
  const written = files.filter((file) => file.name === name).length > 1 ? chosen : name;
  if (!tags().some((tag) => tag[3] === written)) fields.prompt.value = `${fields.prompt.value.trimEnd()} <lora:${written}:1>`.trimStart();
  announce();
}

export function start() {
  onClick("add-lora", add);
  onChange(show);
}
