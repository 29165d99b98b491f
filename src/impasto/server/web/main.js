// Starts the page's parts and joins them.

import * as building from "./building.js";
import { $, ignoreSecondClicks } from "./dom.js";
import { onFile } from "./dropping.js";
import * as engines from "./engines.js";
import * as gallery from "./gallery.js";
import * as generating from "./generating.js";
import * as loras from "./loras.js";
import * as messages from "./messages.js";
import { chooseFile } from "./pictures.js";
import * as plan from "./plan.js";
import { restore } from "./restoring.js";
import * as reworking from "./reworking.js";
import * as settings from "./settings.js";
import * as source from "./source.js";
import * as units from "./units.js";

const { onClick, reporting } = messages;
const TAKERS = { settings: restore, source: source.use, control: units.addControl, reference: units.addReference };
const ON_PICTURE = { reuse: restore, "start-from": source.use, retouch: source.retouch, "refer-to": units.addReference };

const refreshEngines = () => reporting(engines.refresh, $("engine-problem"));

function route() {
  const chosen = location.hash === "#engines" ? "#engines" : "#generate";
  for (const link of document.querySelectorAll("nav a")) {
    $(`${link.hash.slice(1)}-view`).hidden = link.hash !== chosen;
    if (link.hash === chosen) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
  if (chosen !== "#engines") return;
  refreshEngines();
  if (settings.info) building.list(settings.info, settings.models());
}

/** While the user was in another window, files and engines may have come. If the server is down, the plan says so. */
async function catchUp() {
  await settings.refreshLists().catch(() => {});
  route();
  await plan.refresh();
}

async function open() {
  const [jobs] = await Promise.all([gallery.start(), settings.start()]);
  await Promise.all([source.start(), units.start()]);
  loras.start();
  plan.start(engines.mark);
  building.list(settings.info, settings.models());
  building.start(() => refreshEngines().then(plan.refresh));
  generating.start();
  reworking.start();
  onFile((target, file) => {
    location.hash = "#generate";
    reporting(() => TAKERS[target](file));
  });
  onClick("choose-png", async () => restore(await chooseFile()));
  for (const [id, take] of Object.entries(ON_PICTURE)) onClick(id, async () => take(await gallery.current()));
  addEventListener("focus", catchUp);
  settings.announce();
  await generating.rejoin(settings.info.user, jobs);
}

ignoreSecondClicks();
messages.start();
settings.form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", route);
route();
reporting(open);
