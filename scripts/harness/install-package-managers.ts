// Installs the package managers that Debian lacks, at pinned versions, into the user's cache.
import { installNpmPackages, installPythonPackage } from './install-once.ts'

/** Returns the executable directory of each package manager. */
export function installPackageManagers() {
  return {
    pnpm10: installNpmPackages('pnpm', ['pnpm@10.34.11']),
    pnpm12: installNpmPackages('pnpm', ['pnpm@12.31.0']),
    yarnClassic: installNpmPackages('yarn', ['yarn@1.22.22']),
    yarnBerry: installNpmPackages('yarn', ['@yarnpkg/cli-dist@4.19.0']),
    corepack: installNpmPackages('corepack', ['corepack@0.36.0']),
    uv: installPythonPackage('uv', 'uv==0.12.21'),
  }
}

if (import.meta.main) console.log(installPackageManagers())
