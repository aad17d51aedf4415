import type { Files } from '../../scripts/harness/system.ts'

export const USER_PASSWORD = 'password-of-the-user'

/** The files in a user's home that select `registryUrl` for each package manager, with credentials for it. */
export function createUserConfig(registryUrl: string): Files {
  const { host } = new URL(registryUrl)
  const urlWithPassword = `http://user:${USER_PASSWORD}@${host}`
  return {
    '.npmrc': `registry=${registryUrl}/npm/
@private:registry=${registryUrl}/private/
//${host}/:_authToken=${USER_PASSWORD}
always-auth=true
audit=false
update-notifier=false
`,
    '.yarnrc': `registry "${urlWithPassword}/npm/"\n`,
    '.yarnrc.yml': `npmRegistryServer: ${registryUrl}/npm
npmAuthToken: ${USER_PASSWORD}
npmAlwaysAuth: true
unsafeHttpWhitelist: [127.0.0.1]
enableTelemetry: false
`,
    // pip caches responses over plain HTTP only from a trusted host.
    '.config/pip/pip.conf': `[global]
index-url = ${urlWithPassword}/pypi/simple
trusted-host = 127.0.0.1
disable-pip-version-check = true
`,
    '.config/uv/uv.toml': `[[index]]\nurl = "${urlWithPassword}/pypi/simple"\ndefault = true\n`,
    '.cargo/config.toml': `[source.crates-io]
replace-with = "mock"
[registries.mock]
index = "sparse+${registryUrl}/cargo/"
token = "${USER_PASSWORD}"
`,
    '.cargo/credentials.toml': `[registries.mock]\ntoken = "${USER_PASSWORD}"\n`,
    // Without -modcacherw, only root could delete the stack's directory.
    '.config/go/env': `GOPROXY=${urlWithPassword}/go\nGOSUMDB=off\nGOFLAGS=-modcacherw\n`,
    '.netrc': `machine 127.0.0.1 login user password ${USER_PASSWORD}\n`,
    '.m2/settings.xml': `<settings>
  <servers><server><id>mock</id><username>user</username><password>${USER_PASSWORD}</password></server></servers>
  <mirrors><mirror><id>mock</id><mirrorOf>*</mirrorOf><url>${registryUrl}/maven</url></mirror></mirrors>
</settings>
`,
  }
}
