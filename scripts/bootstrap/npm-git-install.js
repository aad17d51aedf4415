import { existsSync, lstatSync, mkdirSync, realpathSync, unlinkSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { root } from './checkout.js'

/**
 * For `npm install --global <git URL>`, npm runs an inner `npm install` in a temporary clone. It inherits
 * `--global` and replaces the destination with a symlink to the clone, which is then deleted. This restores
 * the empty directory that the outer npm expects. pnpm must be a bundled dependency: otherwise npm would
 * unpack it into the clone.
 */
export function repairGlobalGitInstall() {
  const { env } = process
  const isInnerNpm = env._PACOTE_NO_PREPARE_ !== undefined
  if (isInnerNpm || !/\/_cacache\/tmp\/git-clone/.test(root) || !env.npm_config_global_prefix) return
  const destination = join(env.npm_config_global_prefix, 'lib/node_modules/dsh-sidecar')
  if (!existsSync(destination) || !lstatSync(destination).isSymbolicLink()) return
  if (realpathSync(destination) !== resolve(root)) return
  unlinkSync(destination)
  mkdirSync(destination)
}
