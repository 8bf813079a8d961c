const form = document.getElementById("filters");
const items = [...document.querySelectorAll("details")].map((node) => [node, node.textContent.toLowerCase()]);

function filter() {
  const words = form.words.value.toLowerCase().split(/\s+/);
  const kind = form.kind.value;
  for (const [node, text] of items) {
    node.hidden = (kind && node.dataset.kind !== kind) || !words.every((word) => text.includes(word));
  }
  form.shown.value = `${items.filter(([node]) => !node.hidden).length} of ${items.length} shown`;
}

function reveal(hash) {
  const node = document.getElementById(hash.slice(1));
  if (!node?.dataset.kind) return;
  if (node.hidden) {
    form.reset();
    filter();
  }
  node.open = true;
}

form.hidden = false;
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("click", (event) => reveal(event.target.hash ?? ""));
addEventListener("pageshow", filter);
filter();
reveal(location.hash);
