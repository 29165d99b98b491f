// What the browser keeps: the form, the pictures that a job starts from, and the gallery from before the server kept one.

/** Gives a function that runs one request on the store, and fails where storage is off or full. */
function opening(name, store, options) {
  const opened = new Promise((resolve, reject) => {
    const request = indexedDB.open(name, 1);
    request.onupgradeneeded = () => request.result.createObjectStore(store, options);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  opened.catch(() => {}); // each use says so
  return async (mode, act) => {
    const transaction = (await opened).transaction(store, mode);
    const request = act(transaction.objectStore(store));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  };
}

const pictures = opening("impasto", "pictures", { keyPath: "id" });
const inputs = opening("impasto-inputs", "inputs");

/** The oldest first. */
export const all = () => pictures("readonly", (store) => store.getAll()).catch(() => []);
export const forget = (picture) => pictures("readwrite", (store) => store.delete(picture.id));

export const recall = (name) => inputs("readonly", (store) => store.get(name)).catch(() => undefined);
export const remember = (name, value) =>
  inputs("readwrite", (store) => store.put(value, name)).catch(() => {
    throw new Error("The browser could not save this picture, so a reload will lose it.");
  });

/** Small values, which are there at once. Where storage is off, they last only as long as the page. */
export function stored(key, fallback) {
  try {
    return JSON.parse(localStorage.getItem(key)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    // Storage is off or full.
  }
}
