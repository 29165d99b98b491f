// A list of the server's files to search and choose from.

import { $, html } from "./dom.js";

const [dialog, search] = [$("picker"), $("picker-search")];
const MOST_SHOWN = 300;

/** Gives the name that was chosen, or an empty one. `folder` is where such files go. */
export function pick(title, names, folder) {
  const item = (name) => html("li", {}, html("button", { value: name }, name));
  search.oninput = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = names.filter((name) => words.every((word) => name.toLowerCase().includes(word)));
    const rest = found.length > MOST_SHOWN ? `Search to see the other ${found.length - MOST_SHOWN}.` : "";
    $("picker-list").replaceChildren(...found.slice(0, MOST_SHOWN).map(item));
    $("picker-empty").textContent = !names.length
      ? `The server has none. Put them in the folder ${folder} within its --models.`
      : found.length ? rest : "None has such a name.";
  };
  $("picker-title").textContent = title;
  Object.assign(search, { value: "", hidden: !names.length }).oninput();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}
