// Entry point of the npm scripts: runs any missing setup step, then the script. Plain JavaScript without
// dependencies, since it must run on Node 20 in a fresh clone.
import { delimiter, join } from 'node:path'
import { ensureBuild, ensureDependencies, root } from './bootstrap/checkout.js'
import { ensureNode } from './bootstrap/node.js'
import { repairGlobalGitInstall } from './bootstrap/npm-git-install.js'
import { runProcess, getNodeEnv } from './bootstrap/run.js'

const defineBinScript = (name, ...args) => ({ script: `node_modules/.bin/${name}`, args, runsInRoot: true })

/** A script runs in the directory where npm was invoked, unless `runsInRoot` is set. */
const SCRIPTS = {
  start: { script: 'bin/dsh-sidecar.js', needsBuild: true },
  build: { needsBuild: true },
  demo: { script: 'scripts/demo.ts', needsBuild: true },
  bench: { script: 'scripts/bench/main.ts', needsBuild: true },
  chaos: { script: 'scripts/chaos.ts', needsBuild: true },
  docs: { script: 'scripts/docs.ts', runsInRoot: true },
  test: defineBinScript('vitest', 'run', '--project', 'main'),
  'test:system': defineBinScript('vitest', 'run', '--project', 'system'),
  typecheck: defineBinScript('tsc', '--build', '.', 'plugin/panel'),
  lint: defineBinScript('oxlint', '--type-aware', '--deny-warnings'),
  format: defineBinScript('prettier', '--write', '--log-level', 'warn', '.'),
  'format:check': defineBinScript('prettier', '--check', '--log-level', 'warn', '.'),
}

/** Removes npm's variables and PATH entries, so that agents inherit the user's tools and npm log level. */
function removeNpmEnv(env) {
  const npmVariablePattern = /^(npm_(?!config_)|npm_config_(local_prefix|loglevel)$|INIT_CWD$|NODE$)/
  const userEnv = Object.fromEntries(Object.entries(env).filter(([name]) => !npmVariablePattern.test(name)))
  const path = (env.PATH ?? '').split(delimiter)
  const lastNpmIndex = path.findIndex((directory) => directory.endsWith('node-gyp-bin'))
  return { ...userEnv, PATH: path.slice(lastNpmIndex + 1).join(delimiter) }
}

/** Preloads exit-with-parent.js, so that the sidecar exits even if this process is killed. */
function startSidecar(node, script, args, cwd) {
  const preloadPath = join(root, 'daemon/runtime/assets/exit-with-parent.js')
  // An agent could otherwise open a debugger in this process.
  process.on('SIGUSR1', () => {})
  return runProcess(node, ['--require', preloadPath, script, ...(args.length > 0 ? args : ['up'])], {
    cwd,
    // Prefix of the commands that the sidecar suggests.
    env: { ...removeNpmEnv(process.env), DSH_SIDECAR_COMMAND: 'npm start --silent --' },
    stdio: ['inherit', 'inherit', 'inherit', 'ipc'],
  })
}

async function main(name, userArgs) {
  if (!Object.hasOwn(SCRIPTS, name))
    throw new Error(`Unknown script "${name}". Expected one of: ${Object.keys(SCRIPTS).join(', ')}.`)
  const { script, args = [], needsBuild, runsInRoot } = SCRIPTS[name]
  const node = await ensureNode()
  await ensureDependencies(node)
  if (needsBuild) await ensureBuild(node)
  if (name === 'build') repairGlobalGitInstall()
  if (!script) return 0

  const cwd = runsInRoot ? root : process.env.INIT_CWD
  if (name === 'start') return startSidecar(node, join(root, script), userArgs, cwd)
  return runProcess(node, [join(root, script), ...args, ...userArgs], {
    cwd,
    env: getNodeEnv(node),
    stdio: 'inherit',
  })
}

try {
  process.exitCode = await main(process.argv[2], process.argv.slice(3))
} catch (error) {
  console.error(`dsh-sidecar: ${error.message}`)
  process.exitCode = 1
}
