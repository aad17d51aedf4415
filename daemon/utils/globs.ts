import picomatch from 'picomatch'

/** A pattern matches a relative path literally or as a glob, and everything below a directory that it matches. */
export function createPathMatcher(patterns: string[]): (path: string) => boolean {
  const globs = patterns.flatMap((pattern) => (pattern === '.' ? '**' : [pattern, `${pattern}/**`]))
  const matchesGlob = picomatch(globs, { dot: true, nonegate: true })
  return (path) => matchesGlob(path) || patterns.some((pattern) => `${path}/`.startsWith(`${pattern}/`))
}
