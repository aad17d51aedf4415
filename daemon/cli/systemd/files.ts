import { existsSync, globSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expandPath } from '../../../shared/home.ts'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { UNIT_HEADER } from './syntax.ts'
import { UNITS } from './units.ts'
import { wrapSystemErrors } from '../../utils/errors.ts'

export interface UnitLocation {
  system?: boolean
  dir?: string
}

export function getUnitDirectory({ system, dir }: UnitLocation): string {
  const userDirectory = join(process.env.XDG_CONFIG_HOME || '~/.config', 'systemd/user')
  return expandPath(dir ?? (system ? '/etc/systemd/system' : userDirectory))
}

/** Writes all `units`, or none if one would overwrite a file that this command did not generate. */
export function writeUnits(directory: string, units: Record<string, string>): void {
  wrapFileErrors(directory, () => {
    // A stale dsh unit would keep using the Node, plugin and home of the previous installation.
    if (!(UNITS.dsh in units) && listInstalledUnits(directory, [UNITS.dsh]).length > 0) {
      throw new AppError(
        'conflict',
        `${UNITS.dsh} is installed. Pass --dsh to keep a private dsh, or run \`${formatCliCommand('service remove')}\` first.`,
      )
    }
    listInstalledUnits(directory, Object.keys(units))
    mkdirSync(directory, { recursive: true })
    for (const [name, text] of Object.entries(units)) writeFileSync(join(directory, name), text)
  })
}

/** Removes the generated units and their `.wants` symlinks, and returns their names. Keeps drop-ins. */
export function removeUnits(directory: string): string[] {
  return wrapFileErrors(directory, () => {
    const names = listInstalledUnits(directory, Object.values(UNITS))
    const paths = names.flatMap((name) => [...globSync(`*.wants/${name}`, { cwd: directory }), name])
    for (const path of paths) rmSync(join(directory, path))
    return names
  })
}

/** Returns the `names` that exist in `directory`. Throws if one of the files lacks the generated header. */
function listInstalledUnits(directory: string, names: string[]): string[] {
  const existingNames = names.filter((name) => existsSync(join(directory, name)))
  const unmanagedName = existingNames.find(
    (name) => !readFileSync(join(directory, name), 'utf8').startsWith(UNIT_HEADER),
  )
  if (!unmanagedName) return existingNames
  throw new AppError(
    'conflict',
    `${join(directory, unmanagedName)} was not written by this command, and was not modified. Move or delete it first.`,
  )
}

function wrapFileErrors<T>(directory: string, action: () => T): T {
  const fix = 'Use sudo, or pass another directory with --dir.'
  return wrapSystemErrors(`Cannot change ${directory}`, fix, action, 'forbidden')
}
