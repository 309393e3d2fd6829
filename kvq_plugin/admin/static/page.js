// Polls, draws, and says when the figures are old.

const REFRESH_MS = 2000;
const STALE_MS = 7000;

let latest = null;
let answeredAt = Date.now(); // By the wall clock, which also runs while a laptop sleeps.
let failure = "";
let chosenView = null;
let pickedCell = null;

function draw() {
  const { status } = latest;
  show("model", status.model.name);
  show("facts", factsOf(status));
  show("summary", summarise(latest));
  show("worst", worstOf(latest));
  show("drift", describeDrift(status));
  byId("drift").classList.toggle("high", status.error_drift > MAX_DRIFT);
  show("notes", notesOf(status));
  show("no-profile", whyNoProfile(latest));
  byId("download").hidden = !byId("no-profile").hidden;

  const offered = Object.keys(VIEWS).filter((name) => VIEWS[name].hasFigures(latest));
  const view = offered.includes(chosenView) ? chosenView : offered[0];
  for (const choice of byId("views").elements) {
    choice.checked = choice.value === view;
    choice.parentElement.hidden = !offered.includes(choice.value);
  }
  show("legend", VIEWS[view]?.legend);
  const rows = element("table", VIEWS[view]?.table(latest));
  const picked = [...rows.querySelectorAll("[id]")].find((cell) => cell.id === pickedCell);
  if (picked) picked.tabIndex = -1;
  show("map", [...rows.children]);
}

// It runs on a clock of its own, since a frozen server neither answers nor fails.
function drawFreshness() {
  if (!byId("login").hidden) return;
  const age = Date.now() - answeredAt;
  const cause = failure || (age > STALE_MS && CAUSES.TimeoutError);
  const [seconds, minutes] = [Math.floor(age / 1000), Math.floor(age / 60_000)];
  const text = ` Those shown are ${minutes < 2 ? counted(seconds, "second") : counted(minutes, "minute")} old.`;
  // A screen reader should not announce every second.
  const ageNote = latest ? [element("span", text, { ariaLive: "off" })] : [];
  show("problem", cause && [`No fresh figures: ${cause.replace(/\.$/, "")}.`, ...ageNote]);
  document.querySelector("main").classList.toggle("stale", Boolean(cause));
  byId("download").disabled = Boolean(cause);
}

function askForKey(problem) {
  [key, latest, failure] = ["", null, ""];
  show("problem", problem);
  for (const id of ["model", "facts"]) show(id, "");
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function refresh() {
  try {
    const figures = await getFigures();
    const isNew = JSON.stringify(figures) !== JSON.stringify(latest);
    [latest, answeredAt, failure] = [figures, Date.now(), ""];
    if (isNew) draw();
    document.querySelector("main").hidden = false;
  } catch (error) {
    if (error.needsKey) return askForKey(key && "That key was refused.");
    failure = error.message;
  }
  drawFreshness();
  setTimeout(refresh, REFRESH_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  byId("login").reset();
  if (!/^[\x20-\xff]*$/.test(key)) return askForKey("That key has characters that an HTTP header cannot carry.");
  byId("login").hidden = true;
  answeredAt = Date.now();
  drawFreshness();
  refresh();
});
byId("views").addEventListener("change", (event) => {
  chosenView = event.target.value;
  draw();
});
byId("worst").addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link) return;
  event.preventDefault();
  [chosenView, pickedCell] = [link.dataset.view, link.getAttribute("href").slice(1)];
  draw();
  byId(pickedCell).focus({ preventScroll: true });
  byId(pickedCell).scrollIntoView({ block: "center", inline: "center" });
});
byId("download").addEventListener("click", async () => {
  try {
    const href = URL.createObjectURL(await getProfile());
    element("a", [], { href, download: "kvq-profile.safetensors" }).click();
  } catch (error) {
    alert(`No profile: ${error.message}`);
  }
});
setInterval(drawFreshness, 500);
refresh();
