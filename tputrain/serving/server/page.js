// Class names and file names are set only through textContent, so they cannot inject markup.

const BLANK = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>";
const input = document.querySelector("input");
const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
let lastRequest = Promise.resolve(); // Photos are sent one at a time, so that many cannot fill the server's queue.

function addCards(files) {
  const cards = [...files].map((file) => {
    const card = cloneTemplate("card");
    const picture = card.querySelector("img");
    card.querySelector("h2").textContent = file.name;
    const address = URL.createObjectURL(file);
    picture.onload = () => URL.revokeObjectURL(address);
    picture.onerror = () => (picture.src = BLANK); // The server reads formats that a browser cannot show.
    picture.src = address;
    lastRequest = lastRequest
      .then(() => classify(file))
      .then((answer) => show(card, answer))
      .catch((error) => {
        card.classList.add("failed");
        card.querySelector(".verdict").textContent = error.message;
      });
    return card;
  });
  document.getElementById("answers").prepend(...cards);
}

async function classify(file) {
  const response = await fetch("predict?top_k=3", { method: "POST", body: file }).catch(() => {
    throw new Error("The file could not be sent. Is the server still running?");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.replace(/^image: /, ""));
  return reply.predictions[0];
}

function verdict(answer) {
  if (answer.embedding) return `An embedding of ${answer.embedding.length} numbers`;
  if (answer.unknown) return "None of these";
  if (answer.labels?.length === 0) return "No label";
  if (answer.labels) return answer.labels.map((label) => label.class_name).join(", ");
  return answer.class_name;
}

function show(card, answer) {
  card.querySelector(".verdict").textContent = verdict(answer);
  const classes = answer.labels?.length ? answer.labels : answer.top_k;
  for (const entry of classes ?? []) {
    const row = cloneTemplate("class");
    const [name, percent, bar] = row.children;
    name.textContent = entry.class_name;
    percent.textContent = `${(100 * entry.probability).toFixed(1)}%`;
    bar.value = entry.probability;
    card.querySelector("ol").append(row);
  }
}

input.onchange = () => {
  addCards(input.files);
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
  addCards(event.dataTransfer.files);
};

fetch("health")
  .then((response) => response.json())
  .then(({ model }) => {
    document.title = model;
    document.getElementById("model").textContent = model;
  });
