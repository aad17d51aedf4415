// Generates the library `mocklib`, whose `base` is 40, in each registry's format. Each function returns files by URL path.
import { execFileSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import {
  removeDirectory,
  createScratchDirectory,
  writeFiles,
  type Files,
} from '../../scripts/harness/system.ts'

const ZIP_SCRIPT = `import sys, zipfile
with zipfile.ZipFile('output', 'w') as archive:
    for name in sys.argv[1:]: archive.write(name)`

const computeHash = (algorithm: string, data: Uint8Array, encoding: 'hex' | 'base64' = 'hex') =>
  createHash(algorithm).update(data).digest(encoding)

/** Runs `command` with `args` and the names of `files` in a directory that contains them, and reads `outputPath`. */
function buildFile(files: Files, outputPath: string, command: string, ...args: string[]): Buffer {
  const cwd = writeFiles(createScratchDirectory(), files)
  try {
    execFileSync(command, [...args, ...Object.keys(files)], { cwd })
    return readFileSync(join(cwd, outputPath))
  } finally {
    removeDirectory(cwd)
  }
}

const createTarball = (files: Files) => buildFile(files, 'output', 'tar', '-czf', 'output')
const createZip = (files: Files) => buildFile(files, 'output', 'python3', '-c', ZIP_SCRIPT)

export function createNpmPackage(registryUrl: string, registryPath = '/npm', name = 'mocklib'): Files {
  const manifest = { name, version: '1.0.0', bin: { mocklib: 'cli.js' } }
  const tarball = createTarball({
    'package/package.json': JSON.stringify(manifest),
    'package/index.js': 'exports.base = 40\n',
    'package/cli.js': "#!/usr/bin/env node\nconsole.log(require('./index.js').base)\n",
  })
  const tarballPath = `${registryPath}/${name}/-/mocklib-1.0.0.tgz`
  const dist = {
    tarball: registryUrl + tarballPath,
    shasum: computeHash('sha1', tarball),
    integrity: `sha512-${computeHash('sha512', tarball, 'base64')}`,
  }
  return {
    [tarballPath]: tarball,
    [`${registryPath}/${name}`]: JSON.stringify({
      name,
      'dist-tags': { latest: '1.0.0' },
      time: { '1.0.0': '2020-01-01T00:00:00.000Z' },
      versions: { '1.0.0': { ...manifest, dist } },
    }),
  }
}

export function createPythonPackage(): Files {
  const metadataDirectory = 'mocklib-1.0.0.dist-info'
  const files = {
    'mocklib.py': 'base = 40\ndef main(): print(base)\n',
    [`${metadataDirectory}/METADATA`]: 'Metadata-Version: 2.1\nName: mocklib\nVersion: 1.0.0\n',
    [`${metadataDirectory}/WHEEL`]: 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n',
    [`${metadataDirectory}/entry_points.txt`]: '[console_scripts]\nmocklib = mocklib:main\n',
  }
  const recordPath = `${metadataDirectory}/RECORD`
  const record = [...Object.keys(files), recordPath].map((path) => `${path},,\n`).join('')
  const wheel = createZip({ ...files, [recordPath]: record })
  const name = 'mocklib-1.0.0-py3-none-any.whl'
  return {
    [`/pypi/${name}`]: wheel,
    '/pypi/simple/mocklib/': `<!DOCTYPE html><a href="/pypi/${name}#sha256=${computeHash('sha256', wheel)}">${name}</a>`,
  }
}

export function createCrate(registryUrl: string): Files {
  const crate = createTarball({
    'mocklib-1.0.0/Cargo.toml': '[package]\nname = "mocklib"\nversion = "1.0.0"\nedition = "2021"\n',
    'mocklib-1.0.0/src/lib.rs': 'pub const BASE: i32 = 40;\n',
    'mocklib-1.0.0/src/main.rs': 'fn main() { println!("{}", mocklib::BASE); }\n',
  })
  const cksum = computeHash('sha256', crate)
  return {
    '/cargo/config.json': JSON.stringify({ dl: `${registryUrl}/cargo/{crate}-{version}.crate` }),
    '/cargo/mo/ck/mocklib': JSON.stringify({ name: 'mocklib', vers: '1.0.0', deps: [], features: {}, cksum }),
    '/cargo/mocklib-1.0.0.crate': crate,
  }
}

export function createGoModule(): Files {
  const name = 'example.test/mocklib'
  const manifest = `module ${name}\n\ngo 1.19\n`
  return {
    [`/go/${name}/@v/list`]: 'v1.0.0\n',
    [`/go/${name}/@v/v1.0.0.info`]: JSON.stringify({ Version: 'v1.0.0' }),
    [`/go/${name}/@v/v1.0.0.mod`]: manifest,
    [`/go/${name}/@v/v1.0.0.zip`]: createZip({
      [`${name}@v1.0.0/go.mod`]: manifest,
      [`${name}@v1.0.0/base.go`]: 'package mocklib\n\nconst Base = 40\n',
      [`${name}@v1.0.0/cmd/mocklib/main.go`]: `package main\n\nimport ("fmt"; "${name}")\n\nfunc main() { fmt.Println(mocklib.Base) }\n`,
    }),
  }
}

export function createMavenArtifact(): Files {
  const source = 'package mocklib; public class Library { public static int base = 40; }'
  const classPath = 'mocklib/Library.class'
  const classFile = buildFile({ 'mocklib/Library.java': source }, classPath, 'javac')
  const path = '/maven/example/mocklib/1.0.0/mocklib-1.0.0'
  return {
    [`${path}.jar`]: createZip({ [classPath]: classFile }),
    [`${path}.pom`]: `<project><modelVersion>4.0.0</modelVersion>
      <groupId>example</groupId><artifactId>mocklib</artifactId><version>1.0.0</version></project>`,
  }
}
