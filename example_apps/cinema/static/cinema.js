// Text from the server enters the page only as text nodes, never as HTML.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let chosen = null; // The title of the film on show.
let screenings = [];

async function api(path, method = "GET") {
  const token = document.cookie.match(/csrftoken=(\w+)/)?.[1] ?? ""; // Django asks for it.
  const response = await fetch(path, { method, headers: { "X-CSRFToken": token } });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.detail ?? response.statusText);
  return body;
}

function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const nameOf = ({ properties }) => String(properties.title ?? properties.name ?? "");

// Films

async function search() {
  const text = $("search").value;
  const films = await api(`/films?${new URLSearchParams({ q: text })}`).catch((error) => {
    // Without the graph, the box office still knows what is showing.
    $("tagline").textContent = error.message;
    return screenings
      .filter(({ film }) => film.toLowerCase().includes(text.toLowerCase()))
      .map(({ film }) => ({ properties: { title: film } }));
  });
  if (text !== $("search").value) return;
  const item = (film) => html("li", {}, html("button", { onclick: () => choose(film) }, nameOf(film)));
  $("films").replaceChildren(...(films.length ? films.map(item) : [html("li", {}, "No film matches.")]));
  if (chosen === null && films.length) choose(films[0]);
  markChosen();
}

function markChosen() {
  for (const button of $("films").querySelectorAll("button")) {
    button.ariaCurrent = button.textContent === chosen;
  }
}

async function choose(film) {
  $("title").textContent = chosen = nameOf(film);
  $("sale").textContent = "";
  markChosen();
  showSeats();
  if (!film.id) return;
  $("tagline").textContent = [film.properties.year, film.properties.tagline].filter(Boolean).join(" · ");
  $("graph").replaceChildren();
  try {
    const { records } = await api(`/films/${film.id}`);
    if (chosen === nameOf(film)) draw(film, records.filter(([, credit]) => credit));
  } catch (error) {
    $("tagline").textContent = error.message;
  }
}

function draw(film, records) {
  const places = new Map([[film.id, { vertex: film, x: 0, y: 0, r: 18 }]]);
  const ring = (vertices, width, height, r) => {
    const distinct = [...new Map(vertices.map((vertex) => [vertex.id, vertex])).values()];
    distinct.forEach((vertex, index) => {
      const angle = (2 * Math.PI * (index + 0.5)) / distinct.length;
      places.set(vertex.id, { vertex, x: width * Math.cos(angle), y: height * Math.sin(angle), r });
    });
  };
  ring(records.map(([, , person]) => person), 165, 100, 10);
  // Other films go round in the order of their people, so that few lines cross.
  const links = records.filter(([, , , other]) => other).map(([, , person, other]) => ({ person, other }));
  const bearing = ({ id }) => {
    const pulls = links.filter(({ other }) => other.id === id).map(({ person }) => places.get(person.id));
    const sum = (axis) => pulls.reduce((total, place) => total + place[axis], 0);
    return Math.atan2(-sum("y"), -sum("x"));
  };
  ring(links.map(({ other }) => other).sort((a, b) => bearing(a) - bearing(b)), 285, 175, 7);

  const line = (from, to, kind) => {
    const [a, b] = [places.get(from.id), places.get(to.id)];
    return svg("line", { class: kind, x1: a.x, y1: a.y, x2: b.x, y2: b.y });
  };
  const node = ({ vertex, x, y, r }) => {
    const group = svg("g", { class: vertex.label, transform: `translate(${x} ${y})` },
      svg("circle", { r }), svg("text", { y: r + 17 }, nameOf(vertex)));
    if (vertex.label === "movie") group.onclick = () => choose(vertex);
    return group;
  };
  $("graph").replaceChildren(
    ...links.map(({ person, other }) => line(person, other, "")),
    ...records.map(([, credit, person]) => line(film, person, credit.label)),
    ...[...places.values()].map(node),
  );
}

// People

async function listPeople() {
  const names = (await api("/people")).map(nameOf);
  for (const select of [$("start"), $("end")]) {
    select.append(...names.map((name) => new Option(name, name)));
    select.onchange = showPath;
  }
  $("end").selectedIndex = Math.floor(names.length / 2);
  $("degrees").hidden = false;
  await showPath();
}

async function showPath() {
  try {
    const path = await api(`/path?${new URLSearchParams({ start: $("start").value, end: $("end").value })}`);
    $("path").replaceChildren(...path.vertices.map((v) => html("span", { className: v.label }, nameOf(v))));
  } catch (error) {
    $("path").textContent = error.message;
  }
}

// Tickets

const screening = () => screenings.find(({ film }) => film === chosen);

function showSeats() {
  const { seats = 0, sold = [] } = screening() ?? {};
  if ($("seats").children.length !== seats) {
    const seat = (_, index) => html("button", { onclick: () => buy(index + 1) }, index + 1);
    $("seats").replaceChildren(...Array.from({ length: seats }, seat));
  }
  [...$("seats").children].forEach((button, index) => (button.disabled = sold.includes(index + 1)));
}

async function buy(seat) {
  $("sale").textContent = `Buying seat ${seat}…`;
  $("sale").textContent = await api(`/screenings/${screening().id}/seats/${seat}`, "POST").then(
    () => `Seat ${seat} is yours.`,
    (error) => error.message,
  );
  await refreshSeats();
}

async function refreshSeats() {
  const began = performance.now();
  const bar = html("i", {});
  try {
    screenings = await api("/screenings");
    showSeats();
  } catch {
    bar.className = "failed";
  }
  const ms = performance.now() - began;
  bar.title = `${ms.toFixed(0)} ms`;
  bar.style.height = `${Math.min(100, 10 + 1.6 * Math.sqrt(ms))}%`;
  $("pulse").append(bar);
  if ($("pulse").children.length > 40) $("pulse").firstChild.remove();
}

// The pool

async function refreshStats() {
  const stats = await api("/stats").catch(() => ({}));
  for (const figure of document.querySelectorAll("dd")) figure.textContent = stats[figure.id] ?? "–";
}

async function restart() {
  const label = $("restart").textContent;
  Object.assign($("restart"), { disabled: true, textContent: "The database is down…" });
  await api("/demo/restart", "POST").catch(console.error);
  Object.assign($("restart"), { disabled: false, textContent: label });
}

async function repeat(action, ms) {
  for (;;) await Promise.all([action(), sleep(ms)]);
}

$("search").oninput = search;
$("restart").onclick = restart;
repeat(refreshStats, 250);
await refreshSeats();
repeat(refreshSeats, 500);
search();
// Either may be refused: there is no graph on plain PostgreSQL, and no restart outside the demo.
listPeople().catch(() => {});
api("/demo/restart").then(() => ($("restart").hidden = false), () => {});
