const { homedir } = require('node:os')
const path = require('node:path')

/** Returns the directory for reproducible files: dsh, a downloaded Node and the compile cache. */
exports.getCacheDirectory = (env = process.env) => {
  // The XDG specification says to ignore a relative path.
  const base = path.isAbsolute(env.XDG_CACHE_HOME ?? '') ? env.XDG_CACHE_HOME : path.join(homedir(), '.cache')
  return path.join(base, 'dsh-sidecar')
}
