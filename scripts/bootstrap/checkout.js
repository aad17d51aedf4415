import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { runNpm, runStep, getNodeEnv } from './run.js'

export const root = fileURLToPath(new URL('../..', import.meta.url))

const BUILD_INPUTS = [
  'daemon',
  'plugin',
  'shared',
  'scripts/build',
  'scripts/build.ts',
  'package.json',
  'package-lock.json',
]

function readPackages(lockfile) {
  const path = join(root, lockfile)
  return existsSync(path) ? JSON.parse(readFileSync(path, 'utf8')).packages : {}
}

export async function ensureDependencies(node) {
  // npm writes this file last, so an interrupted installation is detected.
  const installed = readPackages('node_modules/.package-lock.json')
  const isMissing = ([path, { version, optional }]) =>
    path && !optional && installed[path]?.version !== version
  if (!Object.entries(readPackages('package-lock.json')).some(isMissing)) return
  await runNpm('installing dependencies', ['ci', '--include=dev', '--ignore-scripts'], root, getNodeEnv(node))
}

/** Searches directories recursively. Returns 0 if `path` does not exist. */
function getLatestMtime(path) {
  const stats = statSync(path, { throwIfNoEntry: false })
  const children = stats?.isDirectory() ? readdirSync(path) : []
  return Math.max(stats?.mtimeMs ?? 0, ...children.map((name) => getLatestMtime(join(path, name))))
}

export async function ensureBuild(node) {
  const builtAt = Math.min(
    ...['cli.cjs', 'plugin.js', 'client.js'].map((name) => getLatestMtime(join(root, 'dist', name))),
  )
  if (BUILD_INPUTS.every((input) => getLatestMtime(join(root, input)) <= builtAt)) return
  await runStep('building', node, [join(root, 'scripts/build.ts')])
}
