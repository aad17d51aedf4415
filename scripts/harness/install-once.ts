// Installs the executables that the system tests need into the user's cache.
import { execFileSync, spawnSync } from 'node:child_process'
import { existsSync, mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { hashSecret } from '../../shared/home.ts'

const runCommand = (command: string, ...args: string[]) =>
  execFileSync(command, args, { stdio: ['ignore', 2, 2] })

/**
 * The directory name includes a hash of `specs`. A Python prefix cannot be moved, so a marker file, written
 * last, indicates a complete installation.
 */
function installOnce(name: string, specs: string[], install: (directory: string) => void): string {
  const directory = join(getCacheDirectory(), `${name}-${hashSecret(specs.join()).slice(0, 12)}`)
  const markerPath = join(directory, 'installed')
  if (existsSync(markerPath)) return directory
  console.error(`Installing ${specs.join(', ')} into ${directory}`)
  rmSync(directory, { recursive: true, force: true })
  mkdirSync(getCacheDirectory(), { recursive: true })
  install(directory)
  writeFileSync(markerPath, '')
  return directory
}

/** Returns the directory of the packages' executables. */
export function installNpmPackages(name: string, specs: string[]): string {
  const flags = ['--no-global', '--no-audit', '--no-fund', '--no-ignore-scripts', '--loglevel=error']
  const install = (prefix: string) => runCommand('npm', 'install', ...flags, '--prefix', prefix, ...specs)
  return join(installOnce(name, specs, install), 'node_modules/.bin')
}

/** Returns the `bin` directory of a Python environment. Needs micromamba, or Python 3.10 or later with venv. */
export function installPythonPackage(name: string, spec: string): string {
  const installWithMicromamba = (prefix: string) => {
    const flags = ['--yes', '--quiet', '--override-channels', '--channel', 'conda-forge']
    runCommand('micromamba', 'create', ...flags, '--prefix', prefix, 'python=3.12', spec)
  }
  const installWithPip = (prefix: string) => {
    runCommand('python3', '-m', 'venv', prefix)
    runCommand(join(prefix, 'bin/pip'), 'install', '--quiet', spec)
  }
  const hasMicromamba = spawnSync('micromamba', ['--version']).status === 0
  return join(installOnce(name, [spec], hasMicromamba ? installWithMicromamba : installWithPip), 'bin')
}
