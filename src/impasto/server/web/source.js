// The image that a job starts from, with its mask.

import * as archive from "./archive.js";
import { $, reveal } from "./dom.js";
import * as editor from "./editor.js";
import * as mask from "./mask.js";
import { notify, onClick, showError, Unready } from "./messages.js";
import { chooseFile, pngBlob, read, sendFile } from "./pictures.js";
import { announce, fields, inSteps, onChange, set, usual } from "./settings.js";

const LARGE = 4; // times the model's usual area
const PREVIEW_SIDE = 720;
let picture; // with `before`, the form's size before it came

export const name = () => picture?.name;
const size = () => [fields.width.value, fields.height.value];
const isCloseUp = () => fields.only_masked.value === "true";
export const isMasked = () => Boolean(picture && mask.asUri());

/** The size at which a model works on a whole picture: its own, or for a large one the model's usual area. */
export function workingSize({ width, height }, model = usual) {
  const excess = (width * height) / (model.width * model.height);
  return [width, height].map((side) => inSteps(excess > LARGE ? side / Math.sqrt(excess) : side, model.size_step));
}

function resize([width, height]) {
  set("width", width);
  set("height", height);
}

/** The form takes the picture's size, unless it holds settings that were restored and wait for this picture. */
export async function use(file, isAwaited = fields.use_source.checked && !picture) {
  const chosen = { ...(await read(file)), before: picture?.before ?? size() };
  if (isMasked()) offerUndo(`${picture.name} and its mask are replaced.`);
  else notify();
  await keep(chosen, null);
  if (!isAwaited) {
    set("only_masked", false);
    resize(workingSize(picture));
  }
  switchOn(true);
  reveal($("edit-mask"));
}

export const retouch = (file) => use(file).then(editor.open);

async function remove() {
  offerUndo(`${picture.name} is removed.`);
  if (fields.use_source.checked) resize(picture.before);
  await keep(null, null);
  switchOn(false);
  $("choose-source").focus();
}

function offerUndo(text) {
  const [last, painted, lastSize] = [picture, mask.saved(), size()];
  const Undo = async () => {
    await keep(last, painted);
    resize(lastSize);
    switchOn(true);
  };
  notify(text, { Undo });
}

/** Switched on with no image, the form asks for one. */
function switchOn(isOn) {
  set("use_source", isOn);
  announce();
}

async function open(chosen, painted) {
  const [bitmap, kept] = await Promise.all([chosen?.preview, painted && pngBlob(painted)].map((blob) => blob && createImageBitmap(blob)));
  picture = chosen;
  if (!chosen) return;
  Object.assign($("source"), { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
  mask.reset(bitmap.width, bitmap.height, kept);
  drawPreview();
}

async function keep(chosen, painted) {
  await open(chosen, painted);
  Promise.all([archive.remember("source", chosen), archive.remember("mask", painted)]).catch(showError);
}

function drawPreview() {
  const scale = PREVIEW_SIDE / Math.max(mask.surface.width, mask.surface.height);
  const [width, height] = [mask.surface.width, mask.surface.height].map((side) => Math.max(1, side * scale));
  const preview = Object.assign($("source-preview").firstChild, { width, height }).getContext("2d");
  preview.drawImage($("source"), 0, 0, width, height);
  preview.globalAlpha = 0.55;
  preview.drawImage(mask.surface, 0, 0, width, height);
}

function show() {
  const isOn = fields.use_source.checked;
  $("source-switch").hidden = !picture && !isOn;
  $("source-tools").hidden = $("edit-mask").hidden = !(picture && isOn);
  $("remove-source").hidden = !picture;
  $("source-state").textContent = !isOn ? "" : !picture ? "Needs its image" : `${picture.name}${isMasked() ? ", masked" : ""}`;
  for (const each of $("source-tools").querySelectorAll(".masked")) each.hidden = !isMasked();
  $("padding-label").hidden = !isCloseUp();
  $("source-size").textContent = isMasked() ? `The result keeps this image's ${picture.width} × ${picture.height}.` : "";
}

async function loadMask() {
  const file = await chooseFile();
  const [{ preview }] = await sendFile("source", file, "mask", { image: picture.image });
  if (!mask.load(await createImageBitmap(pngBlob(preview)))) {
    throw new Error(`${file.name} marks nothing to repaint. Paint the parts that should change white.`);
  }
}

/** Clears the mask as the editor would, so that its Undo brings it back. */
export function clearMask() {
  mask.clear();
  drawPreview();
}

/** The fields that make a request an img2img one. */
export function request(content) {
  if (!fields.use_source.checked) return {};
  if (!picture) throw new Unready("Choose the image to start from, or untick “Start from an image”.", $("choose-source"));
  const start = { init_images: [content(picture)], resize_mode: 1 };
  if (!isMasked()) return start;
  // What is repainted always goes back into the whole image, which so keeps its size.
  const padding = isCloseUp() ? fields.mask_padding.value : Math.min(fields.width.max, Math.max(picture.width, picture.height));
  return { ...start, mask: mask.asUri(), inpainting_fill: 1, inpaint_full_res: true, inpaint_full_res_padding: padding };
}

export async function start() {
  onClick("choose-source", async () => use(await chooseFile()));
  onClick("remove-source", remove);
  onClick("choose-mask", loadMask, $("editor-problem"));
  for (const id of ["edit-mask", "source-preview"]) onClick(id, editor.open);
  editor.start();
  mask.onChange(() => {
    editor.showHistory();
    archive.remember("mask", mask.saved()).catch((error) => showError(error, $("editor-problem")));
  });
  $("editor").addEventListener("close", () => (drawPreview(), announce()));
  fields.only_masked.addEventListener("input", () => resize(isCloseUp() ? [usual.width, usual.height] : workingSize(picture)));
  onChange(show);
  await open(...(await Promise.all(["source", "mask"].map(archive.recall))));
}
