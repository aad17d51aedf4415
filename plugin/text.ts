// Truncation can split a surrogate pair, which `toWellFormed` replaces.
export const takeFirstChars = (text: string, maxChars: number) => text.slice(0, maxChars).toWellFormed()
export const takeLastChars = (text: string, maxChars: number) => text.slice(-maxChars).toWellFormed()
