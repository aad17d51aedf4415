import { createPrivateKey, X509Certificate } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { createSecureContext, type TlsOptions } from 'node:tls'
import { getErrorMessage } from '../../shared/errors.ts'
import { createErrorWithFix, wrapSystemErrors } from '../utils/errors.ts'
import type { Config } from '../config/schema.ts'

/** Reads and validates the TLS files, so that invalid files never replace valid ones. */
export function loadTls({ tlsCert, tlsKey, tlsClientCa }: Config): TlsOptions | undefined {
  if (!tlsCert && !tlsKey && !tlsClientCa) return undefined
  if (!tlsCert || !tlsKey)
    throw createErrorWithFix(
      'TLS needs both tlsCert and tlsKey.',
      `Set ${tlsCert ? 'tlsKey' : 'tlsCert'} too.`,
    )

  const [cert, certificate] = readCertificate('tlsCert', tlsCert)
  const [key, privateKey] = readPem('tlsKey', tlsKey, 'a PEM private key without a passphrase', (pem) =>
    createPrivateKey({ key: pem, passphrase: '' }),
  )
  if (!certificate.checkPrivateKey(privateKey)) {
    throw createErrorWithFix(
      `tlsKey ${tlsKey} does not match tlsCert ${tlsCert}.`,
      'Set tlsKey to the private key of this certificate.',
    )
  }
  const { validFromDate, validToDate } = certificate
  if (validToDate.getTime() < Date.now())
    throw createErrorWithFix(`tlsCert ${tlsCert} expired on ${validToDate.toISOString()}.`, 'Renew it.')
  if (validFromDate.getTime() > Date.now()) {
    throw createErrorWithFix(
      `tlsCert ${tlsCert} is not valid until ${validFromDate.toISOString()}.`,
      "Check this machine's clock.",
    )
  }

  const [ca] = tlsClientCa ? readCertificate('tlsClientCa', tlsClientCa) : []
  const options: TlsOptions = { cert, key, ...(ca && { ca, requestCert: true, rejectUnauthorized: true }) }
  try {
    createSecureContext(options)
  } catch (error) {
    throw createErrorWithFix(
      `OpenSSL rejected tlsCert ${tlsCert} (${getErrorMessage(error)}).`,
      'Generate a new certificate and key.',
    )
  }
  return options
}

export function parseCertificate(tls: TlsOptions | undefined): X509Certificate | undefined {
  return typeof tls?.cert === 'string' ? new X509Certificate(tls.cert) : undefined
}

function readCertificate(setting: string, path: string): [string, X509Certificate] {
  return readPem(setting, path, 'a PEM certificate', (pem) => new X509Certificate(pem))
}

function readPem<T>(setting: string, path: string, format: string, parse: (pem: string) => T): [string, T] {
  const fix = "Check the path, and that the daemon's user may read it."
  const pem = wrapSystemErrors(`Cannot read ${setting} ${path}`, fix, () => readFileSync(path, 'utf8'))
  try {
    return [pem, parse(pem)]
  } catch {
    throw createErrorWithFix(`${setting} ${path} cannot be used.`, `It must be ${format}.`)
  }
}
