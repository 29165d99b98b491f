// The image that a job starts from, and the mask that is painted on it.

import { $, picker, reporting } from "./dom.js";
import { announce, fields, set } from "./settings.js";

const LONGEST_SIDE = 2048; // a phone's photo would be a body of tens of megabytes
const [picture, mask] = [$("source"), $("mask")];
const paint = mask.getContext("2d", { willReadFrequently: true });

const open = (file) =>
  createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });

export async function use(file) {
  const bitmap = await open(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  picture.width = mask.width = Math.max(1, Math.round(bitmap.width * scale));
  picture.height = mask.height = Math.max(1, Math.round(bitmap.height * scale));
  picture.getContext("2d").drawImage(bitmap, 0, 0, picture.width, picture.height);

  // The job keeps its area and takes the picture's proportions.
  const fit = Math.sqrt((fields.width.value * fields.height.value) / (bitmap.width * bitmap.height));
  for (const side of ["width", "height"]) set(side, Math.max(8, Math.round((bitmap[side] * fit) / 8) * 8));
  $("source-section").open = true;
  show(file.name);
}

function show(name) {
  $("source-tools").hidden = $("remove-source").hidden = !name;
  $("source-state").textContent = name;
  $("hires-fields").disabled = Boolean(name);
  announce();
}

async function useMask(file) {
  const bitmap = await open(file);
  paint.clearRect(0, 0, mask.width, mask.height);
  paint.drawImage(bitmap, 0, 0, mask.width, mask.height);
  const pixels = paint.getImageData(0, 0, mask.width, mask.height);
  const { data } = pixels;
  const byAlpha = data.some((value, at) => at % 4 === 3 && value < 128); // as A1111 reads one with transparency
  for (let at = 0; at < data.length; at += 4) {
    if (!byAlpha) data[at + 3] = (data[at] + data[at + 1] + data[at + 2]) / 3;
    data.fill(255, at, at + 3);
  }
  paint.putImageData(pixels, 0, 0);
}

function stroke(from, to) {
  const scale = mask.width / mask.clientWidth;
  Object.assign(paint, { strokeStyle: "#fff", lineCap: "round", lineWidth: ($("brush").value * mask.width) / 100 });
  paint.beginPath();
  paint.moveTo(from[0] * scale, from[1] * scale);
  paint.lineTo(to[0] * scale + 0.01, to[1] * scale); // a line of no length is not drawn
  paint.stroke();
}

/** White on black, or undefined if nothing is painted. */
function maskUri() {
  const { data } = paint.getImageData(0, 0, mask.width, mask.height);
  if (!data.some((value, at) => at % 4 === 3 && value >= 128)) return undefined;
  const flat = mask.cloneNode().getContext("2d");
  flat.fillRect(0, 0, mask.width, mask.height);
  flat.drawImage(mask, 0, 0);
  return flat.canvas.toDataURL();
}

/** The fields that make a request an img2img one. */
export function request() {
  if ($("source-tools").hidden) return {};
  return {
    init_images: [picture.toDataURL()],
    denoising_strength: Number(fields.strength.value),
    resize_mode: 1,
    mask: maskUri(),
    inpainting_fill: 1,
    inpaint_full_res: false,
  };
}

export function start() {
  picker($("choose-source"), $("source-file"), (file) => reporting($("problem"), () => use(file)));
  picker($("choose-mask"), $("mask-file"), (file) => reporting($("problem"), () => useMask(file)));
  $("clear-mask").addEventListener("click", () => paint.clearRect(0, 0, mask.width, mask.height));
  $("remove-source").addEventListener("click", () => {
    $("choose-source").focus();
    show("");
  });
  let last;
  mask.addEventListener("pointerdown", (event) => {
    mask.setPointerCapture(event.pointerId);
    stroke((last = [event.offsetX, event.offsetY]), last);
  });
  mask.addEventListener("pointermove", (event) => {
    if (mask.hasPointerCapture(event.pointerId)) stroke(last, (last = [event.offsetX, event.offsetY]));
  });
}
