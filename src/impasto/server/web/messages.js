// What the page tells its user: why something failed, and what has happened.

import { $, html, reveal } from "./dom.js";

/** An error that the user mends in a certain field, or with a certain button. */
export class Unready extends Error {
  constructor(text, element) {
    super(text);
    this.element = element;
  }
}

/** A field's name for people. */
export const labelOf = (field) => field.getAttribute("aria-label") ?? [...field.labels[0].childNodes].find((node) => node.data?.trim()).data.trim();

// The API's fields that the form knows by another name, or not at all.
const LABELS = { control_type: "Type, under More,", inpaint_full_res: "Only masked", init_images: "a start image", denoising_strength: "Strength", sd_vae: "VAE", sd_model_checkpoint: "Model" };

/** The server's text, with the form's labels in place of the API's fields. Quotations are left as they are. */
export function inPageTerms(text) {
  const fields = $("settings").elements;
  return text.replace(/<[^>]*>|(?<!\w)'[^']*'|(?<![\w./-])[a-z]+(?:_[a-z]+)+(?![\w/-]|\.\w)/g, (word) => {
    const field = fields.namedItem(word);
    return LABELS[word] ?? (field?.labels?.length ? labelOf(field) : word);
  });
}

export function showError(error, place = $("problem")) {
  place.textContent = error.status ? inPageTerms(error.message) : error.message;
  if (error.element) reveal(error.element);
}

/** Does what the user has asked for, and shows in `place` why it failed. */
export async function reporting(work, place = $("problem")) {
  place.textContent = "";
  try {
    await work();
  } catch (error) {
    showError(error, place);
  }
}

export const onClick = (id, work, place) => $(id).addEventListener("click", () => reporting(work, place));

/** Shows a notice until the next one. `actions` are its buttons, by their labels. With no text it is closed. */
export function notify(text = "", actions = {}) {
  const button = ([label, act]) => html("button", { type: "button", onclick: () => (notify(), reporting(act)) }, label);
  $("notice").hidden = !text;
  $("notice-text").textContent = text;
  $("notice-actions").replaceChildren(...Object.entries(actions).map(button));
}

export const isShown = (text) => $("notice-text").textContent === text;

export function start() {
  $("close-notice").addEventListener("click", () => notify());
  $("settings").addEventListener("input", (event) => event.target !== event.currentTarget && ($("problem").textContent = ""));
  for (const button of document.querySelectorAll("dialog .close")) button.addEventListener("click", () => button.closest("dialog").close());
  for (const menu of document.querySelectorAll("[popover].menu")) menu.addEventListener("click", () => menu.hidePopover());
}
