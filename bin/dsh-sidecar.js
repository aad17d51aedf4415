#!/usr/bin/env node
const path = require('node:path')
const { getCacheDirectory } = require('./cache-dir.js')
const { isSupported, MIN_NODE_MAJOR, SUPPORTED_RANGE } = require('./node-version.js')

// By default SIGUSR1 opens the inspector port, and a sandboxed agent can both signal and connect.
process.on('SIGUSR1', () => {})

if (isSupported(process.versions.node)) {
  // The default directory is in /tmp, where a sandboxed agent could write compiled code.
  require('node:module').enableCompileCache(path.join(getCacheDirectory(), 'compiled'))
  require('../dist/cli.cjs')
} else {
  const { existsSync, realpathSync } = require('node:fs')
  const cachedNode = path.join(getCacheDirectory(), `node-${MIN_NODE_MAJOR}`)
  const fix = existsSync(cachedNode)
    ? `To use the Node that \`npm start\` installed, run: export PATH="${path.dirname(realpathSync(cachedNode))}:$PATH"`
    : 'Install a newer Node.'
  console.error(`dsh-sidecar needs Node ${SUPPORTED_RANGE}, and this is ${process.versions.node}. ${fix}`)
  process.exitCode = 1
}
