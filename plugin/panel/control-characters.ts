/** Replaces control and bidirectional characters, which can hide or reorder text, with `<U+XXXX>`. */
export function escapeControlCharacters(text: string): string {
  return text.replace(
    /[^\P{Cc}\t\n]|\p{Bidi_Control}/gu,
    (character) => `<U+${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, '0')}>`,
  )
}
