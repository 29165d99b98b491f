// The reference pictures of a model that edits.

import { call, dataUri } from "./api.js";
import * as archive from "./archive.js";
import { $, html, picker, reporting } from "./dom.js";
import { usual } from "./settings.js";

let chosen = []; // each has its file's name and contents, and a preview

function show() {
  const item = (each) => {
    const onclick = () => {
      chosen = chosen.filter((other) => other !== each);
      $("choose-reference").focus();
      reporting($("problem"), change);
    };
    const image = html("img", { src: `data:image/png;base64,${each.preview}`, alt: `Remove ${each.name}` });
    return html("li", {}, html("button", { type: "button", title: `Remove ${each.name}`, onclick }, image));
  };
  $("references").replaceChildren(...chosen.map(item));
  $("references-state").textContent = chosen.length || "";
}

async function add(file) {
  if (chosen.length >= usual.references) throw new Error(`This model takes at most ${usual.references}. Remove one first.`);
  const image = await dataUri(file);
  const { preview } = await call("impasto/v1/source", { image });
  chosen.push({ name: file.name, image, preview });
  await change();
}

function change() {
  show();
  return archive.remember("references", chosen);
}

export const request = () => ({ reference: usual.references ? chosen.map((each) => each.image) : [] });

export async function start() {
  picker($("choose-reference"), $("reference-file"), (file) => reporting($("problem"), () => add(file)));
  chosen = (await archive.recall("references")) ?? [];
  show();
}
