// The image that a job starts from, and the mask that is painted on it.

import { call, dataUri, pngBlob } from "./api.js";
import * as archive from "./archive.js";
import { $, picker, reporting } from "./dom.js";
import { announce, fields, set, usual } from "./settings.js";

const [picture, mask] = [$("source"), $("mask")];
const paint = mask.getContext("2d", { willReadFrequently: true });
let image; // the file as it was chosen; the canvas only shows it

/** The server reads pictures and masks, so the page takes the same files as the command line, by the same rules. */
async function read(body) {
  const { preview, ...size } = await call("impasto/v1/source", body);
  return [pngBlob(preview), size];
}

export async function use(file) {
  const chosen = await dataUri(file);
  const [preview, size] = await read({ image: chosen });
  const source = { name: file.name, image: chosen, preview };

  // The job keeps its area and takes the picture's proportions.
  const fit = Math.sqrt((fields.width.value * fields.height.value) / (size.width * size.height));
  const step = usual.size_step;
  for (const side of ["width", "height"]) set(side, Math.max(1, Math.round((size[side] * fit) / step)) * step);
  await open(source);
  await Promise.all([archive.remember("mask", null), archive.remember("source", source)]);
}

async function open(source) {
  const bitmap = await createImageBitmap(source.preview);
  image = source.image;
  picture.width = mask.width = bitmap.width;
  picture.height = mask.height = bitmap.height;
  picture.getContext("2d").drawImage(bitmap, 0, 0);
  $("source-section").open = true;
  show(source.name);
}

const rememberMask = () => archive.remember("mask", mask.toDataURL().split(",")[1]);

function show(name) {
  $("source-tools").hidden = $("remove-source").hidden = !name;
  $("source-state").textContent = name;
  $("hires-fields").disabled = Boolean(name);
  announce();
}

const repaints = (data) => data.some((value, at) => at % 4 === 3 && value >= 128);

async function useMask(file) {
  const [preview] = await read({ image, mask: await dataUri(file) });
  const grey = mask.cloneNode().getContext("2d");
  grey.drawImage(await createImageBitmap(preview), 0, 0);
  const pixels = grey.getImageData(0, 0, mask.width, mask.height);
  const { data } = pixels;
  for (let at = 0; at < data.length; at += 4) {
    data[at + 3] = data[at];
    data.fill(255, at, at + 3);
  }
  if (!repaints(data)) throw new Error(`${file.name} marks nothing to repaint. Paint the parts that should change white.`);
  paint.putImageData(pixels, 0, 0);
  await rememberMask();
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
  if (!repaints(data)) return undefined;
  const flat = mask.cloneNode().getContext("2d");
  flat.fillRect(0, 0, mask.width, mask.height);
  flat.drawImage(mask, 0, 0);
  return flat.canvas.toDataURL();
}

/** The fields that make a request an img2img one. */
export function request() {
  if ($("source-tools").hidden) return {};
  return {
    init_images: [image],
    denoising_strength: Number(fields.strength.value),
    resize_mode: 1,
    mask: maskUri(),
    inpainting_fill: 1,
    // What is repainted goes back into the whole picture, which so keeps its size. The job sees this much around it.
    inpaint_full_res: true,
    inpaint_full_res_padding: Math.max(fields.width.value, fields.height.value),
  };
}

export async function start() {
  picker($("choose-source"), $("source-file"), (file) => reporting($("problem"), () => use(file)));
  picker($("choose-mask"), $("mask-file"), (file) => reporting($("problem"), () => useMask(file)));
  $("clear-mask").addEventListener("click", () => {
    paint.clearRect(0, 0, mask.width, mask.height);
    reporting($("problem"), rememberMask);
  });
  $("remove-source").addEventListener("click", () => {
    $("choose-source").focus();
    show("");
    reporting($("problem"), () => Promise.all(["source", "mask"].map((name) => archive.remember(name, null))));
  });
  let last;
  mask.addEventListener("pointerdown", (event) => {
    mask.setPointerCapture(event.pointerId);
    stroke((last = [event.offsetX, event.offsetY]), last);
  });
  mask.addEventListener("pointermove", (event) => {
    if (mask.hasPointerCapture(event.pointerId)) stroke(last, (last = [event.offsetX, event.offsetY]));
  });
  mask.addEventListener("lostpointercapture", () => reporting($("problem"), rememberMask));

  const [source, painted] = await Promise.all(["source", "mask"].map(archive.recall));
  if (source) await open(source);
  if (source && painted) paint.drawImage(await createImageBitmap(pngBlob(painted)), 0, 0);
}
