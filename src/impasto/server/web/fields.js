// Reading, setting and checking fields. One that is hidden counts for nothing: it is neither checked nor sent.

import { html } from "./dom.js";
import { labelOf, Unready } from "./messages.js";

export const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.value);
export const isInUse = (field) => !field.closest("[hidden]:not(.view)");

export function defaultOf(field) {
  if (field.options) return field.options[0]?.value ?? "";
  return field.type === "checkbox" ? field.defaultChecked : field.defaultValue;
}

/** The value as the field spells it, or undefined if the field is a list that lacks it. */
export function spelled(field, value) {
  if (field.type === "checkbox") return Boolean(value);
  const text = String(value);
  const choices = field.options && [...field.options].map((option) => option.value);
  return !choices || choices.includes(text) ? text : choices.find((each) => each.toLowerCase() === text.toLowerCase());
}

/** False if the field is a list that lacks the value. */
export function put(field, value) {
  const own = field && spelled(field, value);
  if (own !== undefined) field[field.type === "checkbox" ? "checked" : "value"] = own;
  return own !== undefined;
}

/** Gives a list its choices. The chosen one stays, even if its file has gone, so that no job silently gets another. */
export function offer(list, choices) {
  const { value } = list;
  const all = !value || choices.includes(value) ? choices : [...choices, value];
  if (all.length === list.length && all.every((each, at) => each === list[at].value)) return;
  list.replaceChildren(...all.map((each) => html("option", { value: each, selected: each === value }, each.replace(/^Use same .*/, "The same"))));
}

function demand(field) {
  const { min, max, step } = field;
  const kind = step === "any" ? "a number" : step > 1 ? `a multiple of ${step}` : "a whole number";
  return `${labelOf(field)} must be ${kind} ${max ? `from ${min} to ${max}` : `of ${min} or more`}.`;
}

/** Throws for the first field within `root` that is in use and has a wrong value. */
export function check(root) {
  const wrong = [...root.querySelectorAll("input[type=number]")].find((field) => isInUse(field) && !field.validity.valid);
  if (wrong) throw new Unready(demand(wrong), wrong);
}
