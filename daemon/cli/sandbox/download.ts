// Provides the sandbox's executables without root, in the user's cache.
import { execFile } from 'node:child_process'
import { globSync, lstatSync, mkdirSync, mkdtempSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import type { SandboxExecutable } from '../../../shared/sandbox.ts'
import { getErrorMessage } from '../../../shared/errors.ts'
import type { Config } from '../../config/schema.ts'
import { getDownloadDirectory } from '../../sandbox/executables.ts'
import { quoteShellWord } from '../format.ts'
import { printNotice } from '../output.ts'
import { DEBIAN_PACKAGES, findMissingExecutables, findSandboxProblem } from './probe.ts'

const CONDA_PACKAGES: Partial<Record<SandboxExecutable, string>> = {
  bwrap: 'bubblewrap>=0.10',
  slirp4netns: 'slirp4netns',
}

const runCommand = promisify(execFile)

/** Installs packages for `names` below `directory`, and returns the directories of their shared libraries. */
type PackageSource = (names: SandboxExecutable[], directory: string) => Promise<string[]>

const installFromCondaForge: PackageSource = async (names, directory) => {
  const packages = names.flatMap((name) => CONDA_PACKAGES[name] ?? [])
  const options = ['--yes', '--quiet', '--override-channels', '--channel', 'conda-forge']
  if (packages.length > 0)
    await runCommand('micromamba', ['create', ...options, '--prefix', join(directory, 'usr'), ...packages])
  return [join(directory, 'usr/lib')]
}

/** apt keeps its package lists and downloads in `directory`, which needs no privileges. */
const installFromApt: PackageSource = async (names, directory) => {
  const state = join(directory, 'apt')
  for (const name of ['lists', 'archives']) mkdirSync(join(state, name, 'partial'), { recursive: true })
  const options = [`Dir::State::Lists=${state}/lists`, `Dir::Cache=${state}`, 'Debug::NoLocking=1']
  const runApt = (...args: string[]) =>
    runCommand('apt-get', ['-qq', ...options.flatMap((option) => ['-o', option]), ...args])
  await runApt('update')
  await runApt(
    'install',
    '--download-only',
    '--reinstall',
    '--no-install-recommends',
    ...names.map((name) => DEBIAN_PACKAGES[name]),
  )
  for (const archive of globSync('archives/*.deb', { cwd: state }))
    await runCommand('dpkg-deb', ['--extract', join(state, archive), directory])
  rmSync(state, { recursive: true })
  return globSync('{,usr/}lib/*-linux-*', { cwd: directory }).map((path) => join(directory, path))
}

/** Downloads what is missing, and throws an `AppError` with the fix if the sandbox still cannot work. */
export async function ensureSandbox(config: Config): Promise<void> {
  if (config.sandboxBackend === 'dsh' || !findSandboxProblem(config)) return
  const sources = { 'conda-forge': installFromCondaForge, apt: installFromApt }
  for (const [sourceName, source] of process.platform === 'linux' ? Object.entries(sources) : []) {
    const missing = findMissingExecutables(config)
    if (missing.length === 0) break
    printNotice(
      `Installing ${missing.join(', ')} for the sandbox from ${sourceName}, into ${getDownloadDirectory()}.`,
    )
    await installExecutables(missing, source).catch((error: unknown) =>
      printNotice(`${sourceName} failed: ${getErrorMessage(error).trim().split('\n').at(-1)}`),
    )
  }
  const problem = findSandboxProblem(config)
  if (problem) throw problem
}

/** An executable counts as installed once its launcher in `bin` exists, so that is written last. */
async function installExecutables(names: SandboxExecutable[], source: PackageSource): Promise<void> {
  const launchers = join(getDownloadDirectory(), 'bin')
  mkdirSync(launchers, { recursive: true })
  const directory = mkdtempSync(join(getDownloadDirectory(), 'packages-'))
  const libraryDirectories = await source(names, directory).catch((error: unknown) => {
    rmSync(directory, { recursive: true, force: true })
    throw error
  })
  for (const name of names) {
    const [path] = globSync(`{,usr/}{bin,sbin}/${name}`, { cwd: directory })
      .map((candidate) => join(directory, candidate))
      .filter((candidate) => lstatSync(candidate).isFile())
    if (path === undefined) continue
    const script = `#!/bin/sh\nLD_LIBRARY_PATH=${quoteShellWord(libraryDirectories.join(':'))} exec ${quoteShellWord(path)} "$@"\n`
    writeFileSync(join(directory, name), script, { mode: 0o755 })
    renameSync(join(directory, name), join(launchers, name))
  }
}
