// Class names and file names are set only as text, so they cannot inject markup.

const BLANK = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>";
const IMAGE_NAME = /\.(jpe?g|png|gif|bmp|webp|avif|tiff?|hei[cf])$/i;
const MAX_PHOTOS_FROM_FOLDERS = 200;
const VERSION_POLL_MS = 5000;

const input = document.querySelector("input");
const notice = document.getElementById("notice");
const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
let lastRequest = Promise.resolve(); // Photos are sent one at a time, so that many cannot fill the server's queue.

function addCards(files) {
  const cards = files.map((file) => {
    const card = cloneTemplate("card");
    card.querySelector("h2 bdi").textContent = file.name;
    const isShown = showPicture(card.querySelector("img"), file);
    lastRequest = lastRequest
      .then(async () => show(card, await classify(file, !(await isShown))))
      .catch((error) => {
        card.classList.add("failed");
        card.querySelector(".verdict").textContent = error.message;
      });
    return card;
  });
  document.getElementById("answers").prepend(...cards);
}

// Resolves to false for a format that the browser cannot show, such as TIFF.
function showPicture(picture, file) {
  const address = URL.createObjectURL(file);
  return new Promise((resolve) => {
    picture.onload = () => resolve(true);
    picture.onerror = () => {
      resolve(false);
      picture.src = BLANK;
    };
    picture.src = address;
  }).finally(() => URL.revokeObjectURL(address));
}

async function classify(file, needsPreview) {
  // `fetch` would give the same error for this as for a server that has stopped.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("The browser cannot read this file.");
  });
  const address = `predict?top_k=3&preview=${needsPreview}`;
  const response = await fetch(address, { method: "POST", body: file }).catch(() => {
    throw new Error("The file could not be sent. Is the server still running?");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.replace(/^image: /, ""));
  showVersion(reply.version);
  return reply;
}

function show(card, { predictions: [answer], version }) {
  if (answer.preview) card.querySelector("img").src = answer.preview;
  card.querySelector(".verdict").replaceChildren(...verdict(answer));
  card.querySelector(".reason").textContent = reason(answer);
  card.querySelector(".version").textContent = `Version ${version}`;
  if (answer.flagged !== undefined) {
    card.classList.toggle("flagged", answer.flagged);
    card.querySelector(".flag").textContent = answer.flagged ? "Flagged" : "Not flagged";
  }
  for (const entry of classesToList(answer)) {
    const row = cloneTemplate("class");
    const [name, percent, bar] = row.children;
    name.textContent = entry.class_name;
    percent.textContent = `${(100 * entry.probability).toFixed(1)}%`;
    bar.value = entry.probability;
    card.querySelector("ol").append(row);
  }
}

// Returns a list of texts and elements.
function verdict(answer) {
  if (answer.embedding) return [`An embedding of ${answer.embedding.length} numbers`];
  if (answer.unknown) return ["None of these"];
  if (answer.labels?.length === 0) return ["No label"];
  const names = (answer.labels ?? [answer]).map((label) => isolated(label.class_name));
  return names.flatMap((name) => [", ", name]).slice(1);
}

// Without <bdi>, neighbouring right-to-left names would change places.
function isolated(text) {
  const element = document.createElement("bdi");
  element.textContent = text;
  return element;
}

function reason(answer) {
  if (answer.unknown) return "It does not resemble the images that the model was trained on.";
  if (answer.labels?.length === 0) return "No class reaches its threshold.";
  if (answer.flagged && !answer.labels) return "Together, the classes to flag are likely enough for a check.";
  return "";
}

function classesToList(answer) {
  if (answer.unknown) return []; // The probabilities assume that the image is of some class.
  if (answer.labels?.length) return answer.labels;
  return answer.top_k ?? [];
}

// Yields the images in a folder and its subfolders, by name. Hidden ones are left out.
async function* imagesIn(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) break;
    entries.push(...batch);
  }
  entries.sort((left, right) => left.name.localeCompare(right.name));
  for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
    if (entry.isDirectory) {
      yield* imagesIn(entry);
    } else if (IMAGE_NAME.test(entry.name)) {
      yield await new Promise((resolve, reject) => entry.file(resolve, reject));
    }
  }
}

async function addFolders(folders) {
  const files = [];
  for (const folder of folders) {
    for await (const file of imagesIn(folder)) {
      if (files.length === MAX_PHOTOS_FROM_FOLDERS) {
        notice.textContent = `These are the first ${files.length} photos. For more, use tputrain predict.`;
        break;
      }
      files.push(file);
    }
  }
  if (files.length === 0) notice.textContent = "There are no photos in what you dropped.";
  addCards(files);
}

function addDropped(items) {
  const files = [];
  const folders = [];
  for (const item of items.filter(({ kind }) => kind === "file")) {
    const entry = item.webkitGetAsEntry();
    if (entry?.isDirectory) folders.push(entry);
    else files.push(item.getAsFile());
  }
  addCards(files);
  if (folders.length === 0) return;
  addFolders(folders).catch(() => {
    notice.textContent = "The browser cannot read that folder. Drop its photos instead.";
  });
}

function showVersion(version) {
  document.getElementById("version").textContent = `Serving version ${version}`;
}

async function refreshHeading() {
  const response = await fetch("health").catch(() => null);
  if (!response?.ok) {
    document.getElementById("version").textContent = "The server does not answer";
    return;
  }
  const { model, version } = await response.json();
  document.title = model;
  document.getElementById("model").textContent = model;
  showVersion(version);
}

input.onchange = () => {
  notice.textContent = "";
  addCards([...input.files]);
  input.value = "";
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  notice.textContent = "";
  addDropped([...event.dataTransfer.items]);
};

refreshHeading();
setInterval(() => document.hidden || refreshHeading(), VERSION_POLL_MS);
