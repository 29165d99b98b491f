// Keeps the gallery in the browser, since the server keeps no pictures. Without storage, each call does nothing.

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("impasto", 1);
  request.onupgradeneeded = () => request.result.createObjectStore("pictures", { keyPath: "id" });
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const using = (mode, act) =>
  opened.then(
    (database) =>
      new Promise((resolve) => {
        const request = act(database.transaction("pictures", mode).objectStore("pictures"));
        request.onsuccess = () => resolve(request.result);
        request.onerror = () => resolve();
      }),
    () => undefined,
  );

/** The oldest first. */
export const all = async () => (await using("readonly", (store) => store.getAll())) ?? [];
export const keep = (picture) => using("readwrite", (store) => store.put(picture));
export const forget = (picture) => using("readwrite", (store) => store.delete(picture.id));
