import { mkdirSync } from 'node:fs'
import { getSidecarHome, getBridgeSocketPath, expandPath } from '../../shared/home.ts'
import { wrapSystemErrors } from '../utils/errors.ts'

/** Creates the sidecar's home directory if it is missing, and returns its path. */
export function ensureHome(): string {
  const home = getSidecarHome()
  const fix = 'Set DSH_SIDECAR_HOME to a directory that you can write.'
  wrapSystemErrors(`Cannot create the home directory ${home}`, fix, () =>
    mkdirSync(home, { recursive: true, mode: 0o700 }),
  )
  return home
}

/** Like `ensureHome`, but first validates the length of the bridge socket path. */
export function ensureServingHome(): string {
  getBridgeSocketPath(getSidecarHome())
  return ensureHome()
}

/** The home of the user's own dsh, not of the private one. */
export const getUserDshHome = () => expandPath(process.env.DSH_HOME?.trim() || '~/.dsh')
