import { readdirSync, readFileSync } from 'node:fs'
import { getPackagePath } from '../../daemon/utils/package.ts'

const PACKAGE_DIR_PATTERN = /^.*node_modules\/(@[^/]+\/)?[^/]+/

/** Returns the license texts of the packages that `inputs` belong to, which must ship with the bundles. */
export function collectLicenses(inputs: string[]): string {
  const directories = new Set(inputs.flatMap((path) => PACKAGE_DIR_PATTERN.exec(path)?.[0] ?? []))
  return [...directories]
    .sort()
    .map(formatNotice)
    .join(`\n${'-'.repeat(80)}\n\n`)
}

function formatNotice(directory: string): string {
  const readPackageFile = (file: string) => readFileSync(getPackagePath(directory, file), 'utf8').trim()
  const { name, version, license } = JSON.parse(readPackageFile('package.json')) as Record<string, string>
  const licenseFiles = readdirSync(getPackagePath(directory)).filter((file) =>
    /^(licen[cs]e|notice)(\.|$)/i.test(file),
  )
  return [`${name} ${version} (${license})`, ...licenseFiles.map(readPackageFile)].join('\n\n') + '\n'
}
