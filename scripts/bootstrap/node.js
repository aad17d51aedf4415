import { spawnSync } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, realpathSync, renameSync, rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { isSupported, MIN_NODE_MAJOR, SUPPORTED_RANGE } from '../../bin/node-version.js'
import { InterruptedError, runNpm, runStep } from './run.js'

/** Both installers return the path of the Node binary under `prefix`. */
async function installFromCondaForge(prefix) {
  const args = ['create', '--yes', '--quiet', '--override-channels', '--channel', 'conda-forge']
  await runStep(`installing Node ${MIN_NODE_MAJOR} from conda-forge`, 'micromamba', [
    ...args,
    '--prefix',
    join(prefix, 'env'),
    `nodejs=${MIN_NODE_MAJOR}`,
  ])
  return join(prefix, 'env/bin/node')
}

async function installFromNpm(prefix) {
  const args = ['install', '--no-ignore-scripts', `node@${MIN_NODE_MAJOR}`]
  await runNpm(`installing Node ${MIN_NODE_MAJOR} from npm`, args, prefix)
  return join(prefix, 'node_modules/node/bin/node')
}

const canExecute = (command) => spawnSync(command, ['--version']).status === 0

/** Returns the path of a Node that dsh supports: the current one, or one in the user's cache. */
export async function ensureNode() {
  if (isSupported(process.versions.node)) return process.execPath
  const cache = getCacheDirectory()
  const link = join(cache, `node-${MIN_NODE_MAJOR}`)
  if (!existsSync(link)) await installNode(cache, link)
  return realpathSync(link)
}

/** A conda prefix cannot be moved, so a symlink, created last, marks the installation as complete. */
async function installNode(cache, link) {
  console.error(
    `dsh-sidecar: Node ${process.versions.node} is too old for dsh, installing a newer one into ${cache}`,
  )
  mkdirSync(cache, { recursive: true })
  const installers = canExecute('micromamba') ? [installFromCondaForge, installFromNpm] : [installFromNpm]
  for (const install of installers) {
    const prefix = mkdtempSync(`${link}-`)
    try {
      const node = await install(prefix)
      if (!canExecute(node)) throw new Error(`Cannot execute ${node} on this system.`)
      symlinkSync(node, join(prefix, 'link'))
      renameSync(join(prefix, 'link'), link)
      return
    } catch (error) {
      rmSync(prefix, { recursive: true, force: true })
      if (error instanceof InterruptedError) throw error
      console.error(`dsh-sidecar: ${error.message}`)
    }
  }
  throw new Error(`Could not install a newer Node. Install Node ${SUPPORTED_RANGE}, and run this again.`)
}
