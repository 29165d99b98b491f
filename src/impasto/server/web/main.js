// Starts the page's parts and joins them.

import { call } from "./api.js";
import * as building from "./building.js";
import { $, picker, reporting } from "./dom.js";
import * as engines from "./engines.js";
import * as gallery from "./gallery.js";
import * as generating from "./generating.js";
import * as plan from "./plan.js";
import * as references from "./references.js";
import { onDrop, restore } from "./restoring.js";
import * as settings from "./settings.js";
import * as source from "./source.js";

const refreshEngines = () => reporting($("engine-problem"), engines.refresh);

function route() {
  const chosen = location.hash === "#engines" ? "#engines" : "#generate";
  for (const link of document.querySelectorAll("nav a")) {
    $(`${link.hash.slice(1)}-view`).hidden = link.hash !== chosen;
    if (link.hash === chosen) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
  if (chosen === "#engines") refreshEngines();
}

function restoreFrom(file) {
  location.hash = "#generate";
  reporting($("problem"), async () => ($("status").textContent = await restore(file)));
}

addEventListener("hashchange", route);
route();
onDrop(restoreFrom);
picker($("choose-png"), $("png-file"), restoreFrom);
$("reuse").addEventListener("click", () => reporting($("problem"), () => gallery.current().then(restoreFrom)));
$("start-from").addEventListener("click", () => reporting($("problem"), () => gallery.current().then(source.use)));
generating.start();

reporting($("problem"), async () => {
  const parts = [gallery.start(), source.start(), references.start()];
  const [info, models, jobs] = await Promise.all([call("impasto/v1/info"), call("sdapi/v1/sd-models"), ...parts]);
  await settings.start(info, models);
  building.start(info, models, () => refreshEngines().then(plan.refresh));
  plan.start(engines.mark);
  settings.announce();
  await generating.rejoin(info.user, jobs);
});
