import { once } from 'node:events'
import { connect, createServer, type AddressInfo, type NetConnectOpts, type Socket } from 'node:net'

type Direction = 'requests' | 'replies'

/** A proxy that can drop data or close its connections on demand. */
export class Relay {
  readonly #server = createServer((downstream) => this.#connectUpstream(downstream))
  readonly #target: NetConnectOpts
  readonly #sockets = new Set<Socket>()
  #droppedDirection: Direction | undefined

  constructor(target: NetConnectOpts) {
    this.#target = target
  }

  /** Listens on the Unix socket `path`, or on a free loopback port if it is omitted. */
  async listen(path?: string): Promise<void> {
    await once(this.#server.listen(path ? { path } : { port: 0, host: '127.0.0.1' }), 'listening')
  }

  get port(): number {
    return (this.#server.address() as AddressInfo).port
  }

  /** Drops data until the connections are closed, since a stream cannot resume after losing bytes. */
  dropData(direction: Direction): void {
    this.#droppedDirection = direction
  }

  closeConnections(): void {
    for (const socket of this.#sockets) socket.destroy()
    this.#droppedDirection = undefined
  }

  close(): void {
    this.#server.close()
    this.closeConnections()
  }

  #connectUpstream(downstream: Socket): void {
    const upstream = connect(this.#target)
    this.#forwardData(downstream, upstream, 'requests')
    this.#forwardData(upstream, downstream, 'replies')
  }

  #forwardData(source: Socket, destination: Socket, direction: Direction): void {
    this.#sockets.add(source.setNoDelay())
    source.on(
      'data',
      (bytes) => this.#droppedDirection !== direction && !source.destroyed && destination.write(bytes),
    )
    // Every error is followed by `close`.
    source.on('error', () => {})
    source.on('close', () => {
      this.#sockets.delete(source)
      destination.destroySoon()
    })
  }
}
