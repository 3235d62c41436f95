// The labelling page. The server says what to show, and stores each answer before it replies.
// Names of files and classes only ever become text nodes.

const CLASS_KEYS = "1234567890";
const TILE_KEYS = "1234567890-=";
const POLL_MS = 1000;
const FLAWS = {
  blank: "This picture is blank",
  dark: "This picture is very dark",
  blurred: "This picture is blurred",
  outlier: "This is unlike all the others",
};

// A reload keeps its place and what it can undo.
sessionStorage.tab ??= crypto.randomUUID();

let view = null; // The server's last reply.
let card = null; // What is on the screen.
let ticked = new Set(); // The classes that Enter would give.
let unticked = new Set(); // The files that are crossed out, where there are several.
let isBusy = false; // Keys are ignored until the next picture can be seen.
let showsEnding = false;
let isAnswerUnsaved = false;
let drawnClasses = "";
let lastRequest = Promise.resolve();

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const listed = (labels) => [...labels].join(", ") || "no class";
const hasTiles = (each) => ["grid", "duplicates"].includes(each?.kind);
const identity = (each) => JSON.stringify([each?.kind, each?.images.map((image) => image.file)]);
const takesClass = () => card && card.kind !== "grid" && !(view.multi_label && hasTiles(card));
const isPreparing = () => view.num_embedded < view.num_images || view.awaits_review;

function element(tag, properties, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

// Talking to the server.

async function post(message) {
  const body = JSON.stringify({ tab: sessionStorage.tab, ...message });
  let response;
  try {
    response = await fetch("api", { method: "POST", headers: { "Content-Type": "application/json" }, body });
  } catch {
    throw new Error("The server does not answer. Run `tputrain label` again, and go on here.");
  }
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

// Requests take turns, so that an older reply never replaces a newer one. Resolves to success.
function request(message) {
  lastRequest = lastRequest.then(async () => {
    try {
      view = await post(message);
      if (message.action !== "look") {
        isAnswerUnsaved = false;
        $("last").textContent = summaryOf(message);
      }
      await render();
      if (message.action !== "look" || !isAnswerUnsaved) $("error").hidden = true;
      return true;
    } catch (error) {
      if (message.action !== "look") isAnswerUnsaved = message.action === "answer";
      $("error").textContent = (isAnswerUnsaved ? "Not saved. " : "") + error.message;
      $("error").hidden = false;
      return false;
    }
  });
  return lastRequest;
}

// Says what has just been saved, so that a wrong key is noticed in time to undo it.
function summaryOf({ labels = {}, exclude = [] }) {
  const given = Object.values(labels).map(listed);
  const parts = [];
  if (given.length) parts.push((given.length > 1 ? `${given.length} as ` : "") + listed(new Set(given)));
  if (exclude.length) parts.push(`${exclude.length} excluded`);
  return parts.length ? `Saved: ${parts.join("; ")}` : "";
}

async function act(message) {
  if (isBusy) return false;
  document.body.ariaBusy = isBusy = true;
  const succeeded = await request(message);
  document.body.ariaBusy = isBusy = false;
  return succeeded;
}

async function pollWhilePreparing() {
  if (!isBusy && (!view || isPreparing())) await request({ action: "look" });
  setTimeout(pollWhilePreparing, POLL_MS);
}

// What the keys and buttons do.

// Gives `labels` to the ticked pictures. Without them, each keeps its own.
function answer(labels) {
  if (!card) return;
  const kept = card.images.filter((image) => !unticked.has(image.file));
  act({
    action: "answer",
    labels: Object.fromEntries(kept.map((image) => [image.file, labels ?? image.labels])),
    [card.kind === "grid" ? "skip" : "exclude"]: [...unticked],
  });
}

function setAside(how) {
  if (card) act({ action: "answer", [how]: card.images.map((image) => image.file) });
}

function pick(name) {
  if (!view.multi_label) return answer([name]);
  if (isBusy) return;
  if (!ticked.delete(name)) ticked.add(name);
  renderControls();
}

function toggleTile(index) {
  const tile = $("stage").children[index];
  if (!tile || isBusy) return;
  const file = card.images[index].file;
  if (!unticked.delete(file)) unticked.add(file);
  tile.ariaPressed = !unticked.has(file);
  renderControls();
}

function switchTo(mode) {
  showsEnding = false;
  act({ action: "mode", mode });
}

function matchingClasses() {
  const typed = $("name").value.trim().toLowerCase();
  const matches = view.classes.filter(({ name }) => name.toLowerCase().includes(typed));
  const exact = matches.filter(({ name }) => name.toLowerCase() === typed);
  return { typed, matches, best: exact[0] ?? matches[0], isNew: typed !== "" && !exact.length };
}

// Answers with a class from the search box, which is added first if it is not given.
async function pickTyped(name) {
  if (name === undefined) {
    if (!(await act({ action: "add_class", name: $("name").value }))) return;
    name = view.added;
  }
  $("name").value = "";
  $("name").blur();
  renderControls();
  if (takesClass()) pick(name);
}

$("accept").onclick = () => answer(card.kind === "duplicates" ? null : [...ticked]);
$("keep").onclick = () => answer(null);
$("skip").onclick = () => setAside("skip");
$("exclude").onclick = () => setAside("exclude");
$("undo").onclick = $("undo-last").onclick = () => {
  showsEnding = false;
  act({ action: "undo" });
};
for (const mode of ["review", "label", "grid"]) $(`mode-${mode}`).onclick = () => switchTo(mode);
$("finish").onclick = () => {
  showsEnding = true;
  act({ action: "look" });
};
$("unskip").onclick = () => {
  showsEnding = false;
  act({ action: "unskip" });
};
$("copy").onclick = () => navigator.clipboard.writeText($("commands").textContent);
$("stop").onclick = async () => {
  await post({ action: "stop" }).catch(() => {});
  for (const button of document.querySelectorAll("button:not(#copy)")) button.disabled = true;
  $("stop").textContent = "Stopped";
};
$("name").oninput = renderControls;
$("add").onclick = (event) => {
  event.preventDefault();
  pickTyped();
};

// After a click, Enter must accept the guess, and not press that button again.
document.addEventListener("click", (event) => {
  if (event.detail) event.target.closest("button")?.blur();
});

document.addEventListener("keydown", (event) => {
  if (!view || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target === $("name")) return onKeyInSearch(event);
  if (event.key === "Enter" && event.target.matches("button:not(.tile)")) return;
  const key = event.key.toLowerCase();
  const buttons = {
    enter: "accept", k: "keep", s: "skip", x: "exclude", u: "undo", backspace: "undo",
    l: "mode-label", g: "mode-grid", f: "finish",
  };
  let action;
  if (key === "/") action = () => $("name").focus();
  else if (hasTiles(card) && TILE_KEYS.includes(key)) action = () => toggleTile(TILE_KEYS.indexOf(key));
  else if (CLASS_KEYS.includes(key)) action = () => $("classes").querySelector(`[data-key="${key}"]`)?.click();
  else if (key in buttons) action = () => $(buttons[key]).hidden || $(buttons[key]).click();
  else return;
  if ($("work").hidden && !["l", "g", "u", "backspace"].includes(key)) return;
  event.preventDefault();
  if (!event.repeat) action(); // A key that is held down must not answer picture after picture.
});

function onKeyInSearch(event) {
  if (event.key === "Escape") {
    $("name").value = "";
    $("name").blur();
    renderControls();
  } else if (event.key === "Enter") {
    event.preventDefault();
    const { typed, best } = matchingClasses();
    if (typed) pickTyped(event.shiftKey ? undefined : best?.name);
  }
}

// Drawing.

function pictures(each) {
  const size = each.kind === "grid" ? "small" : "large";
  return each.images.map((image) => element("img", { src: `${size}/${image.digest}`, alt: image.file }));
}

async function render() {
  const [next, following] = view.cards;
  if (!next || identity(next) !== identity(card)) {
    const loaded = next ? pictures(next) : [];
    await Promise.allSettled(loaded.map((picture) => picture.decode()));
    card = next;
    unticked = new Set();
    ticked = new Set(card?.guess ?? card?.images[0].labels);
    renderStage(loaded);
  }
  if (following) pictures(following); // The browser's cache then has them.
  renderHeader();
  renderControls();
  renderEnding();
}

function renderStage(loaded) {
  $("work").className = card?.kind ?? "";
  $("stage").style.setProperty("--columns", 1);
  if (!card) return $("stage").replaceChildren(element("p", {}, whyNoCard()));
  const maxColumns = $("stage").clientWidth < 500 ? 3 : 4;
  const columns = Math.min(Math.ceil(Math.sqrt(loaded.length)), maxColumns);
  $("stage").style.setProperty("--columns", columns);
  $("stage").replaceChildren(...card.images.map((image, index) => {
    const label = image.labels ? `${listed(image.labels)} · ` : "";
    const caption = element("figcaption", { title: image.file }, element("b", {}, label), image.file);
    if (!hasTiles(card)) return element("figure", {}, loaded[index], caption);
    caption.hidden = card.kind === "grid";
    const tile = { className: "tile", ariaPressed: true, onclick: () => toggleTile(index) };
    return element("button", tile, loaded[index], caption, element("kbd", {}, TILE_KEYS[index]));
  }));
}

function whyNoCard() {
  if (view.mode === "review") return "The labels are checked once all the labelled pictures have been read.";
  if (view.mode === "grid") return "The model is not sure of any other picture yet. Label a few more.";
  if (!view.num_embedded) return "Loading the model. The first time, it has to be downloaded.";
  return "The model is reading some pictures, to choose among them.";
}

function renderHeader() {
  const parts = [`${number(view.num_labelled)} labelled`, `${number(view.num_unlabelled)} unlabelled`];
  if (view.num_embedded < view.num_images) {
    parts.push(`${number(view.num_embedded)} of ${number(view.num_images)} read`);
  }
  $("progress").textContent = parts.join(" · ");
  $("mode-review").hidden = !(view.num_to_review || view.awaits_review);
  $("num-to-review").textContent = view.awaits_review ? "…" : `(${number(view.num_to_review)})`;
  const isOver = !card && view.mode === "label" && !isPreparing();
  $("work").hidden = showsEnding || isOver;
  $("ending").hidden = !$("work").hidden;
  const current = $("work").hidden ? "finish" : `mode-${view.mode}`;
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.id === current;
}

// Returns the heading, the line below it, and the text of the button that Enter presses.
function wording() {
  if (!card) return ["One moment", "", "Accept"];
  const numTicked = card.images.length - unticked.size;
  const label = listed(card.images[0].labels ?? []);
  const question = view.multi_label ? "Which of these does it show?" : "What is this?";
  const save = ticked.size || view.multi_label ? `It is ${listed(ticked)}` : "No guess";
  switch (card.kind) {
    case "question":
      if (!view.classes.length) return [question, "Type the name of its class below.", save];
      return [question, card.guess ? `The model guesses ${listed(card.guess)}. It asks about what it knows least.` : "Guesses begin after a few answers.", save];
    case "random":
      return [question, "This one is drawn at random to measure the accuracy, so the guess is hidden.", save];
    case "grid":
      return [`Are these all ${listed(ticked)}?`, "Untick the wrong ones. You will be asked about those later.", `Confirm ${numTicked}`];
    case "suspect":
      return [`Is this really ${label}?`, `The model thinks that it is ${listed(card.guess)}.`, `Change to ${listed(ticked)}`];
    case "duplicates": {
      const keep = unticked.size ? `Keep ${numTicked}, exclude ${unticked.size}` : "Keep all";
      const relabel = takesClass() ? " Choose a class to give it to all the rest." : "";
      return ["These look alike", `Untick any to exclude.${relabel}`, keep];
    }
    default:
      return [FLAWS[card.kind], `It is labelled ${label}. Exclude it if it does not belong.`, `Keep as ${listed(ticked)}`];
  }
}

function renderControls() {
  [$("prompt").textContent, $("hint").textContent, $("accept-text").textContent] = wording();
  $("accept").disabled = !card || !(ticked.size || view.multi_label);
  $("keep").hidden = card?.kind !== "suspect";
  $("keep-text").textContent = `Keep ${listed(card?.images[0].labels ?? [])}`;
  $("skip").disabled = !card;
  $("exclude").disabled = !card || hasTiles(card);
  $("undo").disabled = $("undo-last").disabled = !view.can_undo;
  $("score").textContent = scoreText();
  renderClasses();
}

function renderClasses() {
  const { typed, matches, best, isNew } = matchingClasses();
  $("add").hidden = !isNew;
  const rows = matches.map((each) => ({
    ...each,
    key: hasTiles(card) ? undefined : CLASS_KEYS[view.classes.indexOf(each)],
    ariaPressed: typed ? each === best : card?.kind !== "duplicates" && ticked.has(each.name),
    disabled: !takesClass(),
  }));
  // Replacing a button under a finger would lose the tap.
  if (JSON.stringify(rows) === drawnClasses) return;
  drawnClasses = JSON.stringify(rows);
  $("classes").replaceChildren(...rows.map(({ name, count, key, ariaPressed, disabled }) => {
    const button = element(
      "button",
      { ariaPressed, disabled, onclick: () => pickTyped(name) },
      element("kbd", { hidden: !key }, key ?? ""),
      element("span", { className: "name", title: name }, name),
      element("span", { className: "count" }, number(count)),
    );
    if (key) button.dataset.key = key;
    return button;
  }));
}

function scoreText() {
  const { num_images: count, accuracy, interval } = view.score;
  if (accuracy !== null) {
    const what = view.multi_label ? "All labels right" : "Accuracy";
    return `${what}: ${percent(accuracy)} (95% interval ${interval.map(percent).join(" to ")}), on ${number(count)} random pictures.`;
  }
  if (!view.can_score) return view.num_unlabelled ? "Too few pictures are unlabelled to measure an accuracy." : "";
  return `No accuracy yet: ${count} of ${view.num_needed_to_score} random questions. “Label” asks them after ${view.num_before_scoring} answers.`;
}

function renderEnding() {
  const lacking = view.classes.filter(({ count }) => !count).map(({ name }) => name);
  $("summary").textContent = `${number(view.num_labelled)} of ${number(view.num_labelled + view.num_unlabelled)} pictures have labels`;
  $("final-score").textContent = scoreText();
  $("advice").textContent = lacking.length ? `No picture is labelled ${listed(lacking)} yet, so the model will not know it.` : "";
  $("corrections").textContent = view.corrections;
  if (!$("commands").textContent) {
    const pieces = view.commands.join("\n").split(/(\s)/);
    $("commands").append(...pieces.map((piece) => (piece.trim() ? element("span", {}, piece) : piece)));
  }
  $("unskip").hidden = !view.num_skipped;
  $("unskip").textContent = `Show the ${number(view.num_skipped)} skipped again`;
}

pollWhilePreparing();
