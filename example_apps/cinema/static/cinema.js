// Text from the server enters the page only as text nodes, never as HTML.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const query = (fields) => new URLSearchParams(fields);
const nameOf = ({ properties }) => String(properties.title ?? properties.name ?? "");

function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Replaces the children of `parent`. If one had the focus, its new copy gets it, or else the title.
function redraw(parent, ...children) {
  const focused = document.activeElement;
  parent.replaceChildren(...children);
  if (focused.isConnected) return;
  const same = (other) => other.hash === focused.hash && other.textContent === focused.textContent;
  ([...parent.querySelectorAll("a, button")].find(same) ?? $("title")).focus({ preventScroll: true });
}

// A `disabled` button would drop the focus, so buttons are `ariaDisabled` and this ignores their clicks.
const ifEnabled = (action) => (event) => event.currentTarget.ariaDisabled === "true" || action();

// Requests

// An error has no `status` if no answer came.
async function api(path, options = {}) {
  const token = document.cookie.match(/csrftoken=(\w+)/)?.[1] ?? ""; // Django asks for it.
  const response = await fetch(path, { ...options, headers: { "X-CSRFToken": token } }).catch(() => {
    throw new Error("The cinema cannot be reached.");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `The cinema answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Gives a function that fills one part of the page by running `fill(get)`, until that succeeds or
// is refused. Each call cancels the one before, so a late answer never lands under a newer question.
function loader(note, fill) {
  let latest;
  return async () => {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    const say = (text = "") => signal.aborted || (note.textContent = text);
    say();
    const slow = setTimeout(() => say(note.textContent || "Loading…"), 400);
    while (!signal.aborted) {
      try {
        say(await fill((path) => api(path, { signal })));
        break;
      } catch ({ message, status = 503 }) {
        const temporary = status >= 500 && status !== 501;
        say(temporary ? `${message} Trying again…` : message);
        if (!temporary) break;
      }
      await sleep(1000);
    }
    clearTimeout(slow);
  };
}

// The programme

const plain = (text) => text.normalize().toLowerCase().replace(/[\s\p{P}]+/gu, " ").trim();
let films = null; // What the graph found for the text in the search box, once it has answered.
let entered = false; // Enter was pressed for that text, and its first film is yet to be opened.

const loadFilms = loader($("films-note"), async (get) => {
  films = await get(`/films?${query({ q: $("search").value })}`).catch((error) => {
    if (error.status === 501) return []; // There is no graph, so only screenings are listed.
    throw error;
  });
  showProgramme();
});

function search() {
  films = null;
  entered = false;
  showProgramme();
  loadFilms();
}

function showProgramme() {
  const links = (films ?? []).map((film) => filmLink(nameOf(film), film.id));
  for (const { film } of films ? (screenings ?? []) : []) {
    const listed = links.some((link) => link.text === film);
    if (!listed && plain(film).includes(plain($("search").value))) links.push(filmLink(film));
  }
  if (!chosen().film && links.length) {
    history.replaceState(null, "", links[0].hash);
    showFilm();
  }
  const items = films && !links.length ? ["No film matches."] : links;
  const list = html("ul", {}, ...items.map((item) => html("li", {}, item)));
  // An unchanged list stays, so that a click under way still lands.
  const addresses = (parent) => [...parent.children].map((item) => item.firstChild.hash ?? "-").join();
  if (addresses(list) !== addresses($("films"))) redraw($("films"), ...list.children);
  markChosen();
  if (!entered || !films || !screenings) return;
  entered = false;
  if (!links.length) return;
  location.hash = links[0].hash;
  $("title").focus(); // Even if the film was open already. On a phone, this puts the keyboard away.
}

function markChosen() {
  const { film, id } = chosen();
  for (const link of $("films").querySelectorAll("a")) {
    link.ariaCurrent = id ? link.hash === location.hash : link.text === film;
  }
}

// The film. The address says which, so links, Back and reloading all work.

const chosen = () => Object.fromEntries(query(location.hash.slice(1)));
const filmLink = (film, id) => html("a", { href: `#${query(id ? { film, id } : { film })}` }, film);

const loadFilm = loader($("tagline"), async (get) => {
  const { film: title, id } = chosen();
  const read = async (id) => {
    if (!/^\d+\.\d+$/.test(id)) return null;
    const found = await get(`/films/${id}`).catch((error) => {
      if (!(error.status < 500)) throw error;
    });
    return found && nameOf(found.records[0][0]) === title ? found.records : null;
  };
  const findId = async () => (await get(`/films?${query({ q: title })}`)).find((f) => nameOf(f) === title)?.id;
  // An id only tells films of one title apart. In an old link it may be gone, or another film's.
  const records = (await read(id)) ?? (await read(await findId()));
  if (!records) {
    const showing = (screenings ?? (await get("/screenings"))).some(({ film }) => film === title);
    return showing ? "No cast or director is listed for this film." : "There is no such film.";
  }
  const [[film]] = records;
  if (id) history.replaceState(null, "", filmLink(title, film.id).hash);
  markChosen();
  draw(film, records.filter(([, credit]) => credit));
  return [film.properties.year, film.properties.tagline].filter(Boolean).join(" · ");
});

function showFilm() {
  const { film = "" } = chosen();
  $("title").textContent = $("showing").textContent = film;
  document.title = [film, document.querySelector("h1").textContent].filter(Boolean).join(" · ");
  redraw($("graph"));
  markChosen();
  showSeats();
  if (film) loadFilm();
}

// The browser lays the names out in three columns, so none is scaled or covers another.
// Only the lines between them are drawn.
let edges = [];

function draw(film, records) {
  const nodes = new Map();
  const column = (vertices, make) =>
    html("div", {}, ...new Set(vertices.map((vertex) => {
      if (!nodes.has(vertex.id)) nodes.set(vertex.id, make(vertex));
      return nodes.get(vertex.id);
    })));
  const links = records.filter(([, , , other]) => other);
  // Each other film stands level with its people, so that few lines cross.
  const level = ({ id }) => {
    const rows = links.flatMap(([, , , other], row) => (other.id === id ? [row] : []));
    return rows.reduce((sum, row) => sum + row) / rows.length;
  };
  const others = links.map(([, , , other]) => other).sort((a, b) => level(a) - level(b));
  redraw(
    $("graph"),
    document.createElementNS("http://www.w3.org/2000/svg", "svg"),
    column([film], () => html("span", { className: "movie" }, nameOf(film))),
    column(records.map(([, , person]) => person), (v) => html("span", { className: "person" }, nameOf(v))),
    column(others, (other) => filmLink(nameOf(other), other.id)),
  );
  edges = [
    ...records.map(([, credit, person]) => [nodes.get(film.id), nodes.get(person.id), credit.label]),
    ...links.map(([, , person, other]) => [nodes.get(person.id), nodes.get(other.id), ""]),
  ];
  drawEdges();
}

function drawEdges() {
  const svg = $("graph").querySelector("svg");
  const level = (node) => node.offsetTop + node.offsetHeight / 2;
  svg?.replaceChildren(...edges.map(([from, to, kind]) => {
    const [left, right] = [from.offsetLeft + from.offsetWidth, to.offsetLeft];
    const middle = (left + right) / 2;
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("class", kind);
    path.setAttribute("d", `M${left} ${level(from)} C${middle} ${level(from)} ${middle} ${level(to)} ${right} ${level(to)}`);
    return path;
  }));
}

// People

const loadPeople = loader($("path-note"), async (get) => {
  const names = (await get("/people")).map(nameOf);
  for (const select of [$("start"), $("end")]) select.append(...names.map((name) => new Option(name, name)));
  $("end").selectedIndex = Math.floor(names.length / 2);
});

const loadPath = loader($("path-note"), async (get) => {
  $("path").replaceChildren();
  const path = await get(`/path?${query({ start: $("start").value, end: $("end").value })}`);
  $("path").replaceChildren(...path.vertices.map((v) => html("span", { className: v.label }, nameOf(v))));
});

// Tickets

// Each ticket records its buyer, so the server can say which seats are this page's now.
const buyer = [...crypto.getRandomValues(new Uint8Array(16))].map((n) => n.toString(16).padStart(2, "0")).join("");
let screenings = null;
let orders = []; // This page's purchases, each shown only under its own film.
const screeningOf = (title) => screenings?.find(({ film }) => film === title);

const loadScreenings = loader($("seats-note"), async (get) => {
  const latest = await get(`/screenings?${query({ buyer })}`);
  const before = screenings && Boolean(screeningOf(chosen().film));
  screenings = latest;
  for (const order of orders) {
    order.doubt = null;
    order.bought ||= screeningOf(order.film)?.yours.includes(order.seat);
  }
  if (before === !screeningOf(chosen().film)) showFilm(); // Its screening has just come or gone.
  showProgramme();
  showSeats();
});

// What is true of an order now, which may not be what its request was told.
function news({ film, seat, pending, bought, doubt, refusal }) {
  const { sold, yours } = screeningOf(film);
  const which = `${seat} for ${film}`;
  if (pending) return `Buying seat ${which}…`;
  if (yours.includes(seat)) return `Seat ${which} is yours.`;
  if (bought) return `Seat ${which} is no longer yours.`;
  if (doubt) return `${doubt} Seat ${which} may or may not be yours.`;
  if (sold.includes(seat)) return `Seat ${which} went to someone else.`;
  return `Seat ${which} was not bought. ${refusal ?? ""}`.trim();
}

function showSeats() {
  const { film } = chosen();
  const { seats = 0, sold = [] } = screeningOf(film) ?? {};
  if ($("seats").children.length !== seats) {
    const seat = (_, index) => html("button", { onclick: ifEnabled(() => buy(index + 1)) }, index + 1);
    redraw($("seats"), ...Array.from({ length: seats }, seat));
  }
  const here = orders.filter((order) => order.film === film);
  const taken = [...sold, ...here.filter(({ pending }) => pending).map(({ seat }) => seat)];
  [...$("seats").children].forEach((button, index) => (button.ariaDisabled = taken.includes(index + 1)));
  const closed = screenings && film && !screeningOf(film);
  $("sale").textContent = closed ? "This film is not showing." : here.map(news).join(" ");
}

async function buy(seat) {
  const { id, film } = screeningOf(chosen().film);
  const order = { film, seat, pending: true };
  orders = [...orders.filter((other) => other.pending || other.film !== film), order];
  showSeats(); // Disables the seat at once, so a second click buys nothing.
  try {
    await api(`/screenings/${id}/seats/${seat}?${query({ buyer })}`, { method: "POST" });
    order.bought = true;
    screeningOf(film)?.sold.push(seat);
    screeningOf(film)?.yours.push(seat);
  } catch ({ message, status = 503 }) {
    if (status >= 500) order.doubt = message; // The sale may have been committed all the same.
    else if (status === 409) screeningOf(film)?.sold.push(seat);
    else order.refusal = message;
  }
  order.pending = false;
  showSeats();
  loadScreenings();
}

// The server says when seats change. Browsers allow a site six connections, so only the oldest
// visible window listens. It tells the others of each change, and every second that it is still there.
// (Web Locks could choose that window, but plain http has none.)
const windows = new BroadcastChannel("seats");
const born = Date.now() + Math.random();
let quietUntil = 0;
let events = null;
let seatsChanged = true;

windows.onmessage = ({ data }) => {
  seatsChanged ||= data.changed;
  if (data.born >= born) return;
  quietUntil = performance.now() + 3000;
  events?.close();
};

function watchSeats() {
  if (document.hidden || performance.now() < quietUntil) return events?.close();
  windows.postMessage({ born, changed: false });
  if (events && events.readyState !== EventSource.CLOSED) return;
  events = new EventSource("/screenings/events"); // Its first event makes up for any gap.
  events.onmessage = events.onerror = () => {
    seatsChanged = true;
    windows.postMessage({ born, changed: true });
  };
}

// However often seats change, they are fetched once at a time.
async function refreshSeats() {
  if (!seatsChanged || document.hidden) return;
  seatsChanged = false;
  await loadScreenings();
}

// The pool

async function ping() {
  const began = performance.now();
  const slow = setTimeout(() => ($("outage").textContent ||= "Waiting for the database…"), 1500);
  const error = await api("/ping").then(() => null, (error) => error);
  clearTimeout(slow);
  $("outage").textContent = error ? `${error.message} The page will catch up by itself.` : "";
  const ms = performance.now() - began;
  const bar = html("i", { className: error ? "failed" : "", title: `${ms.toFixed(0)} ms` });
  bar.style.height = `${Math.min(100, 10 + 1.6 * Math.sqrt(ms))}%`;
  $("pulse").append(bar);
  if ($("pulse").children.length > 40) $("pulse").firstChild.remove();
}

async function refreshStats() {
  const stats = await api("/stats").catch(() => ({}));
  for (const figure of document.querySelectorAll("dd")) figure.textContent = stats[figure.id] ?? "–";
}

// Only the demo has this route, and only for a database of its own.
const offerRestart = loader(html("p", {}), async (get) => {
  await get("/demo/restart");
  $("restart").hidden = false;
});

async function restart() {
  const label = $("restart").textContent;
  Object.assign($("restart"), { ariaDisabled: true, textContent: "The database is down…" });
  await api("/demo/restart", { method: "POST" }).catch(console.error);
  Object.assign($("restart"), { ariaDisabled: false, textContent: label });
}

async function repeat(action, ms) {
  for (;;) await Promise.all([action(), sleep(ms)]);
}

onhashchange = () => {
  entered = false; // A slow search must not replace a film that was chosen since.
  showFilm();
  showProgramme();
  // A link leads to the title. Back and Forward leave the focus on the control that has it.
  if (!document.activeElement.matches("button, input, select")) $("title").focus();
};
// The second click of a double click would open whichever film has taken the first one's place.
$("graph").onclick = (event) => event.detail < 2;
new ResizeObserver(drawEdges).observe($("graph"));
// A page that is kept for Back runs no timers, and hears of no change.
document.onvisibilitychange = () => {
  seatsChanged = true;
  watchSeats();
};
$("search").oninput = search;
$("find").onsubmit = (event) => {
  event.preventDefault();
  entered = $("search").value.trim() !== "";
  showProgramme();
};
$("start").onchange = $("end").onchange = loadPath;
$("restart").onclick = ifEnabled(restart);

showFilm();
search();
repeat(watchSeats, 1000);
repeat(refreshSeats, 100);
loadPeople().then(() => $("start").length && loadPath());
offerRestart();
repeat(refreshStats, 250);
repeat(ping, 500);
