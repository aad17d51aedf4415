import { createCipheriv, createDecipheriv, randomBytes, scryptSync } from 'node:crypto'

const IV_BYTES = 12
const TAG_BYTES = 16

/** AES-256-GCM with a key that scrypt derives once. An encrypted value is the IV, the tag, then the ciphertext. */
export class Cipher {
  readonly #key: Buffer

  constructor(passphrase: string, salt: string) {
    this.#key = scryptSync(passphrase.normalize('NFC'), salt, 32)
  }

  encrypt(plaintext: string | Uint8Array): Buffer {
    const iv = randomBytes(IV_BYTES)
    const cipher = createCipheriv('aes-256-gcm', this.#key, iv)
    const ciphertext = Buffer.concat([cipher.update(plaintext), cipher.final()])
    return Buffer.concat([iv, cipher.getAuthTag(), ciphertext])
  }

  /** Throws if the key is wrong or the value was modified. */
  decrypt(encrypted: Uint8Array): Buffer {
    const decipher = createDecipheriv('aes-256-gcm', this.#key, encrypted.subarray(0, IV_BYTES))
    decipher.setAuthTag(encrypted.subarray(IV_BYTES, IV_BYTES + TAG_BYTES))
    const ciphertext = encrypted.subarray(IV_BYTES + TAG_BYTES)
    return Buffer.concat([decipher.update(ciphertext), decipher.final()])
  }
}
