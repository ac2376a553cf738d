"use strict";
// The CI runners. `rollbox runners` serves this page too, and then has nothing else to show.
function showRunners(runners, alone) {
  byId("runners").hidden = !runners;
  if (!runners) return;
  const total = (counts) => sum(Object.values(counts));
  const detail = (counts) => {
    const some = Object.entries(counts).filter(([, count]) => count);
    return some.map(([name, count]) => `${whole(count)} ${name.replace("_", " ")}`).join(", ") || "0";
  };
  const rows = runners.slots.map((slot) => [
    slot.index,
    element("span", `slot ${slot.state}`, slot.state.replace("_", " ")),
    duration(Math.max(Math.round(runners.time - slot.since), 1)),
    element("span", "", `${counted(slot.cpus.length, "CPU")}, ${size(slot.memory)}`, element("small", "", slot.gpus.join(", "))),
    detail(slot.jobs),
    detail(slot.registration_errors),
    whole(slot.crashes),
    slot.cause || slot.job || slot.runner,
  ]);
  fill("slots", ["Slot", "State", "For", "Size", "Jobs", "Registration errors", "Crashes", "Now"], rows, "Starting.");
  const busy = runners.slots.filter((slot) => slot.state === "busy").length;
  const jobs = counted(sum(runners.slots.map((slot) => total(slot.jobs))), "job");
  byId("scope").textContent = `${runners.scope} · ${busy} of ${runners.slots.length} busy · ${jobs} so far${runners.draining ? " · draining" : ""}`;
  const shapes = [...new Set(runners.slots.map((slot) => slot.labels.join(", ")))].filter(Boolean);
  const notes = [...shapes.map((labels) => `runs-on: [${labels}]`), ...runners.warnings];
  byId("notes").replaceChildren(...notes.map((note) => element("li", "", note)));
  if (!alone) return;
  byId("machine").textContent = `${runners.version} · CI runners`;
  for (const section of document.querySelectorAll("main > :not(#runners)")) section.hidden = true;
}
