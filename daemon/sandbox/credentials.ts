/** Removes the user name, password, query string and conda token from each URL or proxy address in `text`. */
export function stripCredentials(text: string): string {
  return (
    text
      // A password may have an unescaped slash. A port, the next URL of a list and an npm scope are not part of it.
      .replace(/(?<=\/\/)[^\s/:[]+:(?!\/\/|\d+[/,|"'<])(?:(?![,|]https?:\/\/)\S)*@(?<!@\S*\/@)/g, '')
      .replace(/(?<=\/\/)[^\s/]*@/g, '')
      // A proxy's address may omit the scheme.
      .replace(/(^|[\s="'])[^\s/="':@]+:[^\s/]*@/g, '$1')
      .replace(/(\/\/[^\s?"']*)\?[^\s"']*/g, '$1')
      .replace(/(\/\/[^\s/]*)\/t\/[\w-]+(?=\/)/g, '$1')
  )
}
